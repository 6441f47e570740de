"""A network's DARTS cells as fused CPU kernels, with their gradients written out by hand.

Read `level` first, then `tape`. The kernels are in `convolutions`, `pools` and `norms`. They are
written with the vector type of `simd`, and `threads` spreads a call over several threads.
"""
