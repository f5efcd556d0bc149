"""Tasks, models, estimators and the training loop. This package does not import Ray."""
