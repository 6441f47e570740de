"""A site's heads on one network: the common one as it arrives, and those that it fits itself."""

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
    """Says which rotation one sum's features, and the head solved from them, are under."""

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
    """Without a common head, the site solves one from its own images."""

    features: SiteFeatures
    spec: HeadSpec
    sent_head: np.ndarray | None  # the common one, still rotated
    pooled_losses: np.ndarray | None

    @classmethod
    def of(cls, worker: Worker, task: Work, spec: HeadSpec, arrays: Arrays) -> "SiteHeads":
        """Set them up under the weights, head and losses in a task's payload."""
        features: SiteFeatures
        if task.blueprint.network.name == "backbone":
            features = BackboneFeatures(worker, task, arrays, spec.sample)
        else:
            features = NetworkFeatures(worker, task, arrays, spec.sample, spec.measures_norms)
        return cls(features, spec, arrays.get(HEAD), arrays.get(POOLED_LOSSES))

    @cached_property
    def train(self) -> Features:
        return self._projected(self.features.train())

    @cached_property
    def val(self) -> Features:
        return self._projected(self.features.val())

    def rotation(self, width: int) -> Rotation | None:
        key, task = self.spec.rotation, self.features.task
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
        """The head from this site's images only."""
        task = self.features.task
        classes, client = task.blueprint.spec.classes, self.features.worker.client(task)
        in_sample = np.bincount(self.train.labels, minlength=classes)
        at_site = np.bincount(client.train.labels, minlength=classes)
        weights = fitting_weights(in_sample, at_site, self.spec.balanced)
        return ridge.solve_from_features(self.train, weights)

    @cached_property
    def common(self) -> np.ndarray:
        if self.sent_head is None:
            return self.alone
        bias, weight = self.sent_head[:1], self.sent_head[1:].astype(np.float64)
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
        start, silent = self.common, np.count_nonzero(self.common, axis=0) == 0
        if silent[self.train.labels].any():
            start = np.where(silent, self.alone, self.common)
        return personal.fit_site_heads(self.train, start, self.spec.balanced)

    @cached_property
    def losses(self) -> np.ndarray:
        images = max(self.spec.validation.images, len(self.val.labels))
        return personal.loss_table(self.candidates, self.val, self.spec.balanced, images)

    def chosen(self) -> np.ndarray:
        """Give the head that serves this site, scaled so that its outputs are logits."""
        site_losses = self.losses if self.spec.personal or self.sent_head is None else None
        choice = personal.choose(site_losses, self.pooled_losses, self.spec.validation)
        return (choice.scale * self.candidates[choice.head]).astype(np.float32)

    def common_logits(self) -> np.ndarray:
        """Give the common head, at the scale that all sites find for it."""
        site_losses = pooled_losses = None
        if self.pooled_losses is not None:
            pooled_losses = self.pooled_losses[:, :1]
        elif self.spec.personal:
            site_losses = self.losses[:, :1]
        choice = personal.choose(site_losses, pooled_losses, self.spec.validation)
        return (choice.scale * self.common).astype(np.float32)

    def _projected(self, features: Features) -> Features:
        if self.spec.projection is None or not len(features.labels):
            return features
        matrix = _projection(features.rows.shape[1], self.spec.projection)
        return Features(features.rows @ matrix, features.labels)


@lru_cache(maxsize=4)
def _projection(width: int, projected_width: int) -> np.ndarray:
    """Orthonormal, and the same at every site."""
    return np.linalg.qr(stream(0, "projection").standard_normal((width, projected_width)))[0]
