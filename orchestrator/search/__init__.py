"""Adaptive sweeps, whose next cells depend on earlier results: `search` and `refine`."""
