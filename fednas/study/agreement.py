"""Checks, before any training, that the sites of a study can train one model together.

Each site has sent the coordinator a profile: its version of FedNAS, its class names, its images'
shape, and how it decodes its files. In this file, `profiles` maps sites' names to those profiles,
and `settings` are the study's.
"""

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
    """The sites differ in a way that ends the study. The message is sent to all of them."""


def require_agreement(profiles: Mapping[str, Profile], settings: Settings) -> None:
    """Raise unless the sites agree in version, channels, image size, window and class names."""
    by_quoted_name = {repr(site): profile for site, profile in profiles.items()}

    versions = {site: profile.version for site, profile in by_quoted_name.items()}
    _require_equal(
        "versions of FedNAS",
        {COORDINATOR: fednas.__version__} | versions,
        "Install the same one everywhere.",
    )
    channels = {site: profile.shape[0] for site, profile in by_quoted_name.items()}
    _require_equal("images' channels", channels, "Convert all images to grey, or all to colour.")
    if not all(0 < count <= MAX_CHANNELS for count in channels.values()):
        raise FedNASError("A site's images have no channels, or over 1,024. Remove that site.")
    sizes = {site: profile.shape[1:] for site, profile in by_quoted_name.items()}
    _require_equal(
        "image sizes",
        {COORDINATOR: settings.dataset.size} | sizes,
        "Give dataset.image_size only to `fednas serve`, and not to `fednas join`.",
    )
    _require_equal(
        "intensity windows",
        _intensity_windows(by_quoted_name),
        "Give `fednas serve` one dataset.window=[LOW,HIGH].",
    )
    _require_matching_classes(profiles, settings)


def log_other_torch_versions(profiles: Mapping[str, Profile]) -> None:
    """Log the sites' versions of PyTorch that differ from the coordinator's."""
    others = {profile.torch for profile in profiles.values()} - {str(torch.__version__)}
    if others:
        log.info("Some sites have torch %s, which may round differently.", some_of(sorted(others)))


def _require_equal(subject: str, value_by_party: Mapping[str, Any], remedy: str) -> None:
    """Raise a Disagreement that says who has which value, unless all values are equal.

    Args:
        subject: What the values are, in the plural, such as "image sizes".
        value_by_party: The value at each site, or at the coordinator, by its name.
        remedy: The sentence that ends the message.
    """
    first_party_with: dict[Any, str] = {}
    for party, value in value_by_party.items():
        first_party_with.setdefault(value, party)
    if len(first_party_with) > 1:
        examples = some_of([f"{party} has {value}" for value, party in first_party_with.items()])
        raise Disagreement(f"The {subject} differ: {examples}. {remedy}")


def _intensity_windows(profiles: Mapping[str, Profile]) -> dict[str, tuple[float, float]]:
    """Return the raw intensities that become black and white, for each site that has such a pair.

    Only sites whose images have more than 8 bits have one.
    """
    windows = {}
    for site, profile in profiles.items():
        decoding = decoding_of(profile)
        if decoding and (window := decoding.window or decoding.scale):
            windows[site] = window
    return windows


def _require_matching_classes(profiles: Mapping[str, Profile], settings: Settings) -> None:
    """Check the class names as a simulation does, and that two classes have training images."""
    classes_by_site = {site: profile.classes for site, profile in profiles.items()}
    try:
        merge_classes(classes_by_site.values())
        require_matching_classes(classes_by_site, getattr(settings.dataset, "rename", None))
    except FedNASError as error:
        raise Disagreement(
            f"{error}\nGive any dataset.rename to `fednas serve`, and let the sites join again."
        ) from None
    training_profiles = [profile for profile in profiles.values() if not profile.only_tests]
    trained_classes, _ = merge_classes(profile.classes for profile in training_profiles)
    if len(trained_classes) < 2:
        raise Disagreement(
            "Taken together, the sites have training images of fewer than two classes. Add "
            "training images of another class at any site."
        )
