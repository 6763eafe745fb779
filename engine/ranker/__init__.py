"""The ranking model for recommendations. docs/recommend.md describes its score and training."""
