"""Turning files into pixels: downloading, decoding and the cache."""
