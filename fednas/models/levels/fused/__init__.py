"""Level 2: a network's cells as fused CPU kernels, with their gradients written out by hand.

Read `level` first, then `tape`. The kernels are in `convolutions`, `pools` and `norms`,
and `threads` spreads a call over several.
"""
