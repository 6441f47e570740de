"""One run, from checked settings to a complete folder."""
