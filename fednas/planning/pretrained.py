"""The pretrained weights that a run's settings name."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from fednas.config.settings import Settings
from fednas.data.augment import Augmentation
from fednas.errors import FedNASError
from fednas.models import baselines, pretrained, timm_models
from fednas.models.importance import most_important_first
from fednas.models.spec import NetworkSpec


@dataclass
class Pretrained:
    settings: Settings

    @property
    def _architecture(self) -> str:
        return self.settings.timm_architecture or pretrained.RESNET18

    def augmentation(self, channels: int) -> Augmentation:
        """The dataset's, with the mean and deviation that the weights were trained with."""
        augment = self.settings.dataset.augment
        if not self.settings.has_known_weights:
            return augment
        return augment.model_copy(update=pretrained.normalisation(self._architecture, channels))

    @cached_property
    def path(self) -> Path:
        """The user's file, or the cache's copy, which is fetched once."""
        if not isinstance(given := self.settings.pretrained, str):
            return pretrained.fetched(pretrained.repository_of(self._architecture))
        if not (path := Path(given).expanduser()).is_file():
            raise FedNASError(f"pretrained: there is no file {path}. Check the path.")
        return path

    @cached_property
    def sha256(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def weights(self, spec: NetworkSpec, strict: bool = False) -> dict[str, Tensor]:
        """Every tensor of the network but its classifier's. For a space, its largest member's."""
        in_space = self.settings.uses_space
        build = baselines.resnet18 if in_space else self.settings.model.network()
        body = pretrained.backbone(self.path, spec, build, strict=strict)
        return most_important_first(body) if in_space else body


def require_fit(settings: Settings, spec: NetworkSpec) -> None:
    """What a new run must meet. One that has begun goes on as it began."""
    if architecture := settings.timm_architecture:
        timm_models.require_size(spec, architecture)
    if isinstance(settings.pretrained, str):
        Pretrained(settings).weights(spec, strict=True)
