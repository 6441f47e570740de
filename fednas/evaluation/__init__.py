"""How far a model can be trusted: measures with intervals, thresholds, and a page about them."""
