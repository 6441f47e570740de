"""Which image files there are, by folders or by a table."""
