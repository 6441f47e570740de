"""From settings to the stages of a run."""
