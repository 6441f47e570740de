"""Readers, partitions, splits and batches."""
