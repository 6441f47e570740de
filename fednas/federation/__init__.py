"""The coordinator's side of federated learning: it sends tasks to sites and adds up the answers."""
