"""`fednas -m key=a,b …` runs a sweep: one job for each combination of the listed values.

Hydra launches the jobs. This package gives each a folder, and reports on them at the end.
"""
