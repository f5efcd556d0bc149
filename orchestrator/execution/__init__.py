"""Schedules packs, runs them, and stages their rows in the store. It does not import Ray."""
