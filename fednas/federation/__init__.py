"""Rounds: tasks out, updates back, one new state."""
