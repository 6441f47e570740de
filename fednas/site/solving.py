"""A site's part in closed-form heads on a backbone: it sums, it judges, and it may solve alone."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import softmax

from fednas.learners.features import Features
from fednas.learners.supervised import class_weights
from fednas.seeding import stream
from fednas.site import ridge, tally
from fednas.site.features import TRAIN, VAL, KeptFeatures
from fednas.site.messages import Solving

ERROR, BRIER, HIT = range(3)  # the columns of `judged`
WORST = 4.0  # that an image's error counts as


@dataclass(frozen=True)
class Solver:
    kept: KeptFeatures
    solving: Solving

    def sums(self) -> ridge.Sums:
        (rows, labels), blueprint = self._sample(TRAIN), self.kept.blueprint
        counts = np.bincount(labels, minlength=blueprint.spec.classes)
        weighs = blueprint.training.class_weights
        return ridge.Sums.of(
            rows, labels, class_weights(counts) if weighs else np.ones(len(counts))
        )

    def heads_alone(self) -> np.ndarray:
        sums, classes = self.sums(), self.kept.blueprint.spec.classes
        counts = np.bincount(self.kept.client.train.labels, minlength=classes)
        shift = ridge.shift(sums, counts, self.solving.balanced)
        return ridge.variants(ridge.solve(sums).logits[None], shift[None])

    def best_alone(self) -> np.ndarray:
        heads = self.heads_alone()
        return heads[self.totals(heads)[:, BRIER].argmin()]

    def totals(self, heads: np.ndarray) -> np.ndarray:
        """Over validation images."""
        val = self._sample(VAL)
        return np.array([self.judged(head, val).sum(0) for head in heads])

    def judged(self, head: np.ndarray, found: Features) -> np.ndarray:
        """For each image: the regression's squared error, the Brier score, and a hit."""
        outputs, labels = logits(head, found[0]), found[1]
        wanted, hits = np.eye(head.shape[1])[labels], tally.named_classes(outputs) == labels
        forms = outputs / ridge.LOGIT_SCALE, softmax(outputs, 1)
        each = np.column_stack([*(np.square(x - wanted).sum(1) for x in forms), hits])
        weights = class_weights(np.bincount(labels))[labels, None] if self.solving.balanced else 1
        return weights * each.clip(0, WORST)

    def _sample(self, split: int) -> Features:
        (rows, labels), width = self.kept.of(split, self.solving.images[split]), self.solving.width
        return rows @ _projection(rows.shape[1], width) if width else rows, labels


def logits(head: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return rows.astype(np.float64) @ head[1:] + head[0]


@lru_cache(maxsize=4)
def _projection(features: int, width: int) -> np.ndarray:
    """Orthonormal, and the same at every site."""
    return np.linalg.qr(stream(0, "projection").standard_normal((features, width)))[0]
