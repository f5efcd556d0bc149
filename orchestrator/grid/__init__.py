"""Parses a grid file and expands it into validated cells."""
