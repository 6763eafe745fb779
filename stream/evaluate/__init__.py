"""Classification and link-prediction scores of vectors, for `ripplewalk evaluate`."""
