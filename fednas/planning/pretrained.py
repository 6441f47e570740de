"""Pretrained weights: where they come from, and what they expect of the images."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

import safetensors.torch
import torch
from torch import Tensor

from fednas.config.settings import Settings
from fednas.data.augment import Augmentation
from fednas.errors import FedNASError
from fednas.heartbeat import activity
from fednas.learners.sharing import head
from fednas.models import baselines, timm_models
from fednas.models.importance import most_important_first
from fednas.models.spec import NetworkSpec

RESNET18 = "timm/resnet18.a1_in1k"  # Wightman et al., 2021; Apache 2.0
HUB_FILE = "model.safetensors"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass
class Pretrained:
    settings: Settings

    @property
    def _architecture(self) -> str | None:
        return self.settings.timm_architecture

    def augmentation(self, channels: int) -> Augmentation:
        """The dataset's, with the mean and deviation that the weights were trained with."""
        augment = self.settings.dataset.augment
        if not self.settings.has_known_weights:
            return augment
        if channels not in (1, 3):
            raise FedNASError(
                f"Pretrained weights take colour or grey images, and these have {channels} "
                "channels. Use pretrained=false."
            )
        mean, std = IMAGENET_MEAN, IMAGENET_STD
        if self._architecture:
            recipe = timm_models.recipe(self._architecture)
            mean, std = recipe.mean, recipe.std
        expected = {"mean": tuple(mean), "std": tuple(std)}
        if channels == 1:
            expected = {name: (fmean(values),) for name, values in expected.items()}
        return augment.model_copy(update=expected)

    @cached_property
    def path(self) -> Path:
        """The user's file, or the cache's copy, which is fetched once."""
        if isinstance(given := self.settings.pretrained, str):
            if not (path := Path(given).expanduser()).is_file():
                raise FedNASError(f"pretrained: there is no file {path}. Check the path.")
            return path
        if self._architecture is None:
            return _fetched(RESNET18)
        if not (repository := timm_models.recipe(self._architecture).hf_hub_id):
            raise FedNASError(
                f"timm has no weights for {self._architecture}. Give pretrained=FILE.safetensors."
            )
        return _fetched(repository)

    @cached_property
    def sha256(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def weights(self, spec: NetworkSpec) -> dict[str, Tensor]:
        """Every tensor of the network but its head. For a space, those of its largest member."""
        try:
            found = safetensors.torch.load_file(self.path)
        except safetensors.SafetensorError as error:
            raise FedNASError(
                f"{self.path} is damaged, or no safetensors file ({error}). Fetch it again, or "
                "write one with safetensors.torch.save_file."
            ) from None
        with torch.random.fork_rng([]):
            if self._architecture:
                found = self._through_timm(spec, self._architecture)
            elif self.settings.has_known_weights and spec.in_channels == 1:
                found |= {n: found[n].sum(1, keepdim=True) for n in found if n == "conv1.weight"}
            in_space = self.settings.uses_space
            network = (baselines.resnet18 if in_space else self.settings.model.network())(spec)
        own, replaced = network.state_dict(), head(network)
        body = {name: self._fitting(found, name, own[name]) for name in own if name not in replaced}
        return most_important_first(body) if in_space else body

    def _through_timm(self, spec: NetworkSpec, architecture: str) -> dict[str, Tensor]:
        """It adapts the weights to the images' size and channels."""
        try:
            return timm_models.created(spec, architecture, self.path).state_dict()
        except (RuntimeError, KeyError) as error:
            raise self._misfit(f"{str(error).strip():.300}") from None

    def _fitting(self, found: dict[str, Tensor], name: str, own: Tensor) -> Tensor:
        if name not in found:
            if name.endswith("num_batches_tracked"):  # which many files leave out
                return own
            raise self._misfit(f"it has no tensor {name}")
        if found[name].shape != own.shape:
            raise self._misfit(f"its {name} is {[*found[name].shape]}, not {[*own.shape]}")
        if not (tensor := found[name].to(own.dtype)).isfinite().all():
            raise self._misfit(f"its {name} is not finite")
        return tensor

    def _misfit(self, cause: str) -> FedNASError:
        return FedNASError(
            f"{self.path} does not fit this network: {cause}. Give this network's weights, "
            "under the names of its state_dict."
        )


def _fetched(repository: str) -> Path:
    import huggingface_hub as hub

    # A copy at hand wins, so that a stored run keeps its weights and needs no network.
    if isinstance(copy := hub.try_to_load_from_cache(repository, HUB_FILE), str):
        return Path(copy)
    try:
        with activity(lambda: f"Fetching {repository}"):
            return Path(hub.hf_hub_download(repository, HUB_FILE))
    except Exception as error:  # each version of the hub's HTTP client has errors of its own
        raise FedNASError(
            f"Cannot fetch {repository} ({type(error).__name__}), and there is no copy here. On "
            f"any computer, save https://huggingface.co/{repository}/resolve/main/{HUB_FILE}, "
            f"and give it as pretrained=PATH/{HUB_FILE}."
        ) from error
