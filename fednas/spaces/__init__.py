"""Genotypes: how they are written, what they cost, and the limits that they must keep."""
