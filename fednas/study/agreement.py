"""What the sites of a study must have in common, checked before any training."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

import fednas
from fednas.config.settings import Settings
from fednas.data.labels.class_names import require_matching_classes
from fednas.data.labels.spelling import merge_classes
from fednas.errors import FedNASError, some_of
from fednas.study.profiles import decoding_of
from fednas.study.wire import Profile

COORDINATOR = "the coordinator"
MAX_CHANNELS = 1024

log = logging.getLogger(__name__)


class Disagreement(FedNASError):
    """Sites differ in a way that ends the study. All of them are told the message."""


def require_agreement(profiles: Mapping[str, Profile], settings: Settings) -> None:
    """Raise unless those sites, by their names, can train one model together."""
    named = {repr(site): profile for site, profile in profiles.items()}
    versions = {site: profile.version for site, profile in named.items()}
    _require_one(
        "versions of FedNAS",
        {COORDINATOR: fednas.__version__} | versions,
        "Install the same one everywhere.",
    )
    channels = {site: profile.shape[0] for site, profile in named.items()}
    _require_one("images' channels", channels, "Convert them to one kind.")
    if not all(0 < count <= MAX_CHANNELS for count in channels.values()):
        raise FedNASError("A site's images have no channels, or over 1,024. Remove that site.")
    sizes = {site: profile.shape[1:] for site, profile in named.items()}
    _require_one(
        "image sizes",
        {COORDINATOR: settings.dataset.size} | sizes,
        "Give dataset.image_size to `fednas serve` alone.",
    )
    _require_one(
        "intensity windows", _windows(named), "Give `fednas serve` one dataset.window=[LOW,HIGH]."
    )
    _require_matching_classes(profiles, settings)


def mention_other_torch(profiles: Mapping[str, Profile]) -> None:
    """Log the sites' versions of PyTorch that differ from the coordinator's."""
    others = {profile.torch for profile in profiles.values()} - {str(torch.__version__)}
    if others:
        log.info("Some sites have torch %s, which may round otherwise.", some_of(sorted(others)))


def _require_one(what: str, value_by_holder: Mapping[str, Any], fix: str) -> None:
    first_holders: dict[Any, str] = {}
    for holder, value in value_by_holder.items():
        first_holders.setdefault(value, holder)
    if len(first_holders) > 1:
        examples = some_of([f"{holder} has {value}" for value, holder in first_holders.items()])
        raise Disagreement(f"The {what} differ: {examples}. {fix}")


def _windows(profiles: Mapping[str, Profile]) -> dict[str, tuple[float, float]]:
    """Only sites with images of more than 8 bits have one."""
    windows = {}
    for site, profile in profiles.items():
        decoding = decoding_of(profile)
        if decoding and (window := decoding.window or decoding.scale):
            windows[site] = window
    return windows


def _require_matching_classes(profiles: Mapping[str, Profile], settings: Settings) -> None:
    classes_by_site = {site: profile.classes for site, profile in profiles.items()}
    try:
        merge_classes(classes_by_site.values())
        require_matching_classes(classes_by_site, getattr(settings.dataset, "rename", None))
    except FedNASError as error:
        raise Disagreement(
            f"{error}\nGive any dataset.rename to `fednas serve`, and let the sites join again."
        ) from None
    taught, _ = merge_classes(x.classes for x in profiles.values() if not x.only_tests)
    if len(taught) < 2:
        raise Disagreement(
            "A study needs training images of two classes or more between its sites. Add some."
        )
