"""Training a pack: its state, its step, and when a run stops."""
