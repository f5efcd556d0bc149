"""The built-in model families, one per module. `base.py` defines the interface."""
