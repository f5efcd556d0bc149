"""Estimates transition points from the stored tables. Imports neither torch nor Ray."""
