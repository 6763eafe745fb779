"""The combined settings model, its loader, and the generator of its reference page."""
