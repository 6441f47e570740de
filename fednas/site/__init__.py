"""A site, which is one client of a federated run: it owns its images, and answers tasks.

The same code serves a real site on its own machine, and the clients of a simulation.
"""
