"""Evolutionary search within budgets: `shared_training`, then `evolve`, then ordinary training."""
