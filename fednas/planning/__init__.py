"""Turns a run's settings into its sites and its list of stages, and refuses unsound runs."""
