"""Where a run reports as it goes: W&B and other loggers."""
