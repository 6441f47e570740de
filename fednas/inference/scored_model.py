"""Works out a finished model's detector and evaluation from what its scoring has kept.

When a site (one hospital, or one simulated client) scores a model, it keeps the logits and, for a
pretrained backbone, the features of single images. Using those again makes the site's own files
agree exactly with the figures that it reported. The network runs only for what is missing.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fednas.data.images import Shard
from fednas.evaluation import unfamiliar
from fednas.evaluation.unfamiliar import Descriptors, Detector
from fednas.heads.sampling import Sample
from fednas.inference.card import Card
from fednas.inference.classifier import Classifier, Outputs
from fednas.inference.evaluating import OWN_TEST, Evaluation
from fednas.inference.inputs import Inputs
from fednas.inference.site_images import SiteImages
from fednas.seeding import stream
from fednas.site.messages import Arrays
from fednas.site.scoring import FEATURES, LOGITS


@dataclass
class ScoredModel:
    """A finished model, with its site's images and what the scoring has kept of them."""

    card: Card
    load_model: Callable[[], Classifier]  # which takes time, and is seldom needed
    site_images: SiteImages
    kept_outputs: Sequence[Arrays]  # as `SiteFolder.outputs` gives them, for each site

    def fit_detector(self) -> Detector | None:
        """Fit the detector of unfamiliar images to the training and validation images.

        Returns:
            None for a private run, a network that is not pretrained, or too few images.
        """
        if self.card.private or not self.card.network.pretrained:
            return None
        train = self.site_images.train
        val = self.site_images.val
        # Classes take turns, so that a rare one is familiar too.
        train = self._sample(Sample(train=0, val=0).by_turns(train, 0, stream(0)))
        patients = self.site_images.patients(train)
        if not unfamiliar.has_enough_images(patients):
            return None
        val = self._sample(val[stream(0).permutation(len(val))])
        features, layouts = self._describe(train + val)
        if not np.isfinite(features).all():
            return None
        on_train = Descriptors(features[: len(train)], layouts[: len(train)])
        on_val = Descriptors(features[len(train) :], layouts[len(train) :])
        return Detector.fit(on_train, patients, on_val)

    def evaluate(self, test: Shard, detector: Detector | None) -> Evaluation:
        """Evaluate the model on the `test` images, of which `detector` flags the unfamiliar."""
        logits = self._look_up(LOGITS, test)
        if logits is None:
            outputs = self.load_model().run(self._batches(test))
        else:
            outputs = Outputs.of(logits, None)
        if detector:
            scores = detector.unfamiliarity(*map(torch.tensor, self._describe(test)))
            outputs = outputs._replace(unfamiliarity=scores.numpy())
        return Evaluation(self.card, self.site_images.images, test, outputs, OWN_TEST)

    def _sample(self, shard: Shard) -> Shard:
        """Take a shard's first images for the detector, preferring those with kept features."""
        has_features = np.zeros(len(shard), bool)
        for arrays in self.kept_outputs:
            has_features |= np.isin(shard.rows, arrays.get(FEATURES[0], ()))
        if has_features.sum() >= min(len(shard), unfamiliar.MIN_IMAGES):
            shard = shard[has_features]
        return shard[: unfamiliar.MAX_IMAGES]

    def _describe(self, shard: Shard) -> Descriptors:
        """Return the features and the layout scores of a shard's images."""
        features = self._look_up(FEATURES, shard)
        if features is None:
            features = self.load_model().compute_features(self._batches(shard))
        layouts = torch.cat([unfamiliar.measure_layouts(batch) for batch in self._batches(shard)])
        return Descriptors(features, layouts.numpy())

    def _batches(self, shard: Shard) -> Iterator[torch.Tensor]:
        """Yield a shard's images in batches, normalised as the network takes them."""
        pixels = self.site_images.images.pixels.open()
        return Inputs(self.card.preprocessing).batches_of_rows(pixels, shard.rows)

    def _look_up(self, names: tuple[str, str], shard: Shard) -> np.ndarray | None:
        """Return a kept row of values for each of a shard's images, or None if any is missing.

        Args:
            names: `LOGITS` or `FEATURES`: the keys of the images' numbers and of their values.
        """
        rows_name, values_name = names
        by_row: dict[int, np.ndarray] = {}
        for arrays in self.kept_outputs:
            if rows_name in arrays:
                by_row.update(zip(arrays[rows_name].tolist(), arrays[values_name], strict=True))
        rows = shard.rows.tolist()
        if not by_row.keys() >= set(rows):
            return None
        return np.stack([by_row[row] for row in rows])
