"""A site: it owns its images and its personal tensors, and answers tasks."""
