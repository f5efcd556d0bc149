"""The built-in tasks, one per module. `base.py` defines the interface."""
