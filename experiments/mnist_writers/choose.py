"""Draws the writers of `experiment=mnist_writers` from all of MNIST."""

import argparse

import numpy as np

WRITERS = 32
MIN_IMAGES = 100  # that a writer needs, to be drawn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="an .npz file with the arrays images, labels and writer")
parser.add_argument("out", help="the .npz file to write")
options = parser.parse_args()

with np.load(options.source) as mnist:
    writers, counts = np.unique(mnist["writer"], return_counts=True)
    drawn = np.random.default_rng(0).permutation(writers[counts >= MIN_IMAGES])[:WRITERS]
    kept = np.isin(mnist["writer"], drawn)
    np.savez(options.out, **{name: mnist[name][kept] for name in ("images", "labels", "writer")})
