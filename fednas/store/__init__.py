"""A run's folder: its identity, checkpoints and results."""
