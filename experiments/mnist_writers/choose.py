"""`python choose.py ALL.npz SOME.npz` keeps 40 of MNIST's writers, as the clients of a new file.

ALL.npz has the arrays `images`, `labels` and `writer`. The writers are those of QMNIST (Yadav and
Bottou, 2019).
"""

import sys

import numpy as np

WRITERS, FEWEST_IMAGES = 40, 100

everything = np.load(sys.argv[1])
names, counts = np.unique(everything["writer"], return_counts=True)
chosen = np.random.default_rng(0).choice(names[counts >= FEWEST_IMAGES], WRITERS, replace=False)
kept = np.isin(everything["writer"], chosen)
images, labels, writers = (everything[name][kept] for name in ("images", "labels", "writer"))
np.savez(sys.argv[2], images=images, labels=labels, client=writers)
