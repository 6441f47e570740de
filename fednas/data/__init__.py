"""Reading datasets, dividing them among clients and into splits, and serving them as batches."""
