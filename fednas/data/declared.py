"""Validation and test images that the user set aside, handed to the clients."""

import logging

import numpy as np

from fednas.data.faults import some
from fednas.data.images import ImageSet, Shard, positions_by_name
from fednas.seeding import stream

log = logging.getLogger(__name__)


def hand_out_declared(
    images: ImageSet,
    held: dict[str, Shard],
    by_owner: bool,
    personalized: bool,
    seed: int,
    split: str,
    declared: Shard,
) -> dict[str, Shard]:
    """Each image goes to its owner, or else to a client that trains on its class."""
    given, loose, untrained = dict.fromkeys(held, Shard.empty()), declared, []
    if by_owner and images.owners is not None:
        loose = Shard.empty()
        for owner, positions in positions_by_name(images.owners[declared.rows]).items():
            if owner in held:
                given[owner] = declared[positions]
            elif owner and personalized:
                untrained.append(owner)
            else:
                loose += declared[positions]
    if untrained:
        log.warning(
            "These clients have no training images, so their %s images are unused: %s.",
            split,
            some(untrained),
        )
    if len(loose):
        shares = _like_training(images, list(held.values()), loose, stream(seed, "declared", split))
        given = {name: given[name] + share for name, share in zip(held, shares, strict=True)}
    without = [name for name in held if len(held[name]) and not len(given[name])]
    if len(declared) and without:
        log.warning(
            "These clients have no declared %s images, and hold out training images instead: %s.",
            split,
            some(without),
        )
    return given


def _like_training(
    images: ImageSet, held: list[Shard], loose: Shard, rng: np.random.Generator
) -> list[Shard]:
    """Share out each class as its training images are, so that a client's mix stays its own."""
    counts = np.array([np.bincount(shard.labels, minlength=len(images.classes)) for shard in held])
    units = images.units(loose)
    receivers = np.empty(len(loose), dtype=np.int64)
    for label, members in positions_by_name(loose.commonest_labels(units)).items():
        bounds = np.cumsum(counts[:, label] if counts[:, label].any() else counts.sum(axis=1))
        points = (rng.permutation(len(members)) + rng.random()) / len(members) * bounds[-1]
        for member, point in zip(members, points, strict=True):
            receivers[units[member]] = np.searchsorted(bounds, point, side="right")
    return [loose[receivers == index] for index in range(len(held))]
