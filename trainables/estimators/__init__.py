"""The built-in baseline estimators, one per module. `base.py` defines the interface."""
