"""Carry out one run: take its checked settings, train, and leave a complete output folder."""
