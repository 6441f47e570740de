"""The architecture searches. Each describes a run as a `Recipe`: its stages, in order."""
