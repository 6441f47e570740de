"""Downloading, decoding, tables and the cache."""
