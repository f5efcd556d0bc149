"""Baseline predictions, risk summaries, and the rows of an evaluated cell."""
