"""A site's linear heads on one network: the common head that it is sent, and those that it fits.

A head is a matrix of (1 + width) × classes, with the biases first. The common head is solved from
all sites' sums. Under secure aggregation it arrives rotated by a secret that only the sites share.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from fednas.heads import personal, ridge
from fednas.heads.features import BackboneFeatures, NetworkFeatures, SiteFeatures
from fednas.heads.personal import Validation
from fednas.heads.ridge import Features
from fednas.heads.sampling import Sample, fitting_weights
from fednas.options import Count, Options
from fednas.secure.keys import SiteKeys, derive
from fednas.secure.rotation import Rotation, rotation_of
from fednas.seeding import stream
from fednas.site.messages import Arrays, Work
from fednas.site.worker import Worker

HEAD, POOLED_LOSSES = "head", "pooled_losses"  # in a payload


class RotationKey(Options):
    """Names the secret rotation of one sum's features, and of the head that is solved from them."""

    label: str
    public: bool = False  # whether it comes from the run's seed, and not from the sites' secret


class HeadSpec(Options):
    """How a site takes part in solving one network's head."""

    sample: Sample
    balanced: bool  # whether every class counts alike
    personal: bool = False  # whether it fits a head of its own
    validation: Validation = Validation()  # behind the losses that choose among heads and scales
    projection: Count | None = None  # the width of a random projection that replaces the features
    measures_norms: bool = False
    rotation: RotationKey | None = None


@dataclass
class SiteHeads:
    """A site's features and heads for one task, each computed when first needed.

    If no common head was sent, the head from the site's own images takes its place.
    """

    features: SiteFeatures
    spec: HeadSpec
    sent_head: np.ndarray | None  # the common one, still rotated
    pooled_losses: np.ndarray | None

    @classmethod
    def of(cls, worker: Worker, task: Work, spec: HeadSpec, arrays: Arrays) -> "SiteHeads":
        """Set up the heads for one task.

        Args:
            worker: Holds the site's images and its cache of features.
            task: Names the site and the network.
            spec: Says which images are used, and whether the site fits its own head.
            arrays: The task's payload: network weights, and any common head and pooled losses.
        """
        features: SiteFeatures
        if task.blueprint.network.name == "backbone":
            features = BackboneFeatures(worker, task, arrays, spec.sample)
        else:
            features = NetworkFeatures(worker, task, arrays, spec.sample, spec.measures_norms)
        return cls(features, spec, arrays.get(HEAD), arrays.get(POOLED_LOSSES))

    @cached_property
    def train(self) -> Features:
        """The features and labels of the training sample, projected if the spec asks for it."""
        return self._projected(self.features.train())

    @cached_property
    def val(self) -> Features:
        """The features and labels of the validation sample, projected if the spec asks for it."""
        return self._projected(self.features.val())

    def rotation(self, width: int) -> Rotation | None:
        """Derive the secret rotation for features of this width. None if they are not rotated."""
        key = self.spec.rotation
        task = self.features.task
        if key is None:
            return None
        if key.public:
            secret = stream(task.blueprint.seed, "rotation").bytes(32)
        else:
            folder = self.features.worker.holdings.folder(task.site)
            secret = bytes.fromhex(SiteKeys.load(folder.path).rotation_secret)
        return rotation_of(derive(secret, b"rotation", key.label.encode()), width)

    @cached_property
    def alone(self) -> np.ndarray:
        """The head that is solved from this site's images only."""
        task = self.features.task
        classes = task.blueprint.spec.classes
        client = self.features.worker.client(task)
        sample_counts = np.bincount(self.train.labels, minlength=classes)
        site_counts = np.bincount(client.train.labels, minlength=classes)
        weights = fitting_weights(sample_counts, site_counts, self.spec.balanced)
        return ridge.solve_from_features(self.train, weights)

    @cached_property
    def common(self) -> np.ndarray:
        """The common head with its rotation undone, or the site's own if none was sent."""
        if self.sent_head is None:
            return self.alone
        bias = self.sent_head[:1]
        weight = self.sent_head[1:].astype(np.float64)
        rotation = self.rotation(len(weight))
        return np.vstack([bias, rotation.rotate_back(weight) if rotation else weight])

    @cached_property
    def candidates(self) -> list[np.ndarray]:
        """The heads that validation chooses among. The common one comes first."""
        if not self.spec.personal:
            return [self.common]
        if self.sent_head is None:
            return [self.common] * (1 + len(personal.PULLS))
        # The common head is silent on a class that too few images had, or only an unseen site has.
        start = self.common
        silent = np.count_nonzero(self.common, axis=0) == 0
        if silent[self.train.labels].any():
            start = np.where(silent, self.alone, self.common)
        return personal.fit_site_heads(self.train, start, self.spec.balanced)

    @cached_property
    def losses(self) -> np.ndarray:
        """The validation losses of each candidate head at each scale. See `personal.loss_table`."""
        images = max(self.spec.validation.images, len(self.val.labels))
        return personal.loss_table(self.candidates, self.val, self.spec.balanced, images)

    def chosen(self) -> np.ndarray:
        """Return the head that validation chooses for this site, scaled to output logits."""
        site_losses = self.losses if self.spec.personal or self.sent_head is None else None
        choice = personal.choose(site_losses, self.pooled_losses, self.spec.validation)
        return (choice.scale * self.candidates[choice.head]).astype(np.float32)

    def common_logits(self) -> np.ndarray:
        """Return the common head, scaled to output logits by all sites' validation images."""
        site_losses = pooled_losses = None
        if self.pooled_losses is not None:
            pooled_losses = self.pooled_losses[:, :1]
        elif self.spec.personal:
            site_losses = self.losses[:, :1]
        choice = personal.choose(site_losses, pooled_losses, self.spec.validation)
        return (choice.scale * self.common).astype(np.float32)

    def _projected(self, features: Features) -> Features:
        """Project features to the width in the spec, or return them as they are if it has none."""
        if self.spec.projection is None or not len(features.labels):
            return features
        matrix = _projection(features.rows.shape[1], self.spec.projection)
        return Features(features.rows @ matrix, features.labels)


@lru_cache(maxsize=4)
def _projection(width: int, projected_width: int) -> np.ndarray:
    """Return a random orthonormal matrix of width × projected_width, the same at every site."""
    return np.linalg.qr(stream(0, "projection").standard_normal((width, projected_width)))[0]
