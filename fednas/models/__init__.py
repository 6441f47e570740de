"""The search space and every network."""
