"""Scores new edges before training on them: live AUC, live recall and surprising edges."""
