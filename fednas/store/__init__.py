"""A run's folder on the disk: what identifies the run, its checkpoints, and its results."""
