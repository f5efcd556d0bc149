"""Finds a grid's pending work, partitions it into packs, and estimates its cost."""
