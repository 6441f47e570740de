"""A study: a federated run in which the coordinator and the sites are on different machines.

The coordinator's side, from the top: `coordinator`, `opening`, `hub`, `responder`, `server`.
A site's side, from the top: `joining`, `participant`, `link`, `connection`, `dialling`.
Both use `wire` and `chunks` for the messages, and `kits` and `certificates` for access.
"""
