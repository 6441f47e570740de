"""Draws the writers of `experiment=mnist_writers` from all of MNIST."""

import argparse

import numpy as np

WRITERS, FEWEST_IMAGES = 32, 100

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="an .npz file with the arrays images, labels and writer")
parser.add_argument("out", help="the .npz file to write")
given = parser.parse_args()

with np.load(given.source) as mnist:
    writers, counts = np.unique(mnist["writer"], return_counts=True)
    drawn = np.random.default_rng(0).permutation(writers[counts >= FEWEST_IMAGES])[:WRITERS]
    kept = np.isin(mnist["writer"], drawn)
    np.savez(given.out, **{name: mnist[name][kept] for name in ("images", "labels", "writer")})
