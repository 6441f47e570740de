"""`fednas -m key=a,b …`: Hydra launches the jobs, and we give them folders and sum them up."""
