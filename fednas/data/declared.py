"""Distributes among the clients the validation and test images that the user set aside.

Such a split is "declared". A `Shard` is a subset of the dataset's images with their labels. An
image's owner is the site or user that the data itself names for it.
"""

import logging

import numpy as np

from fednas.data.faults import format_names
from fednas.data.images import ImageSet, Shard, positions_by_name
from fednas.seeding import stream

log = logging.getLogger(__name__)


def distribute_declared(
    images: ImageSet,
    train_shards: dict[str, Shard],
    by_owner: bool,
    personalized: bool,
    seed: int,
    split: str,
    declared: Shard,
) -> dict[str, Shard]:
    """Give each declared held-out image to its owner, or else to a client that has its class.

    Args:
        images: The whole dataset.
        train_shards: Each client's training images, by the client's id.
        by_owner: Whether the clients are the data's owners, and not simulated ones.
        personalized: Whether each client gets its own model. If so, images whose owner is no client
            are dropped, and otherwise they are shared out.
        seed: The run's seed.
        split: "val" or "test".
        declared: The images of that split to distribute.

    Returns:
        The images that each client receives, by its id.
    """
    received = dict.fromkeys(train_shards, Shard.empty())
    unassigned = declared
    untrained_owners = []
    if by_owner and images.owners is not None:
        unassigned = Shard.empty()
        for owner, positions in positions_by_name(images.owners[declared.rows]).items():
            if owner in train_shards:
                received[owner] = declared[positions]
            elif owner and personalized:
                untrained_owners.append(owner)
            else:
                unassigned += declared[positions]
    if untrained_owners:
        log.warning(
            "These clients have no training images, so their %s images are unused: %s.",
            split,
            format_names(untrained_owners),
        )
    if len(unassigned):
        rng = stream(seed, "declared", split)
        shares = _share_like_training(images, list(train_shards.values()), unassigned, rng)
        for name, share in zip(train_shards, shares, strict=True):
            received[name] += share
    left_without = [name for name in received if len(train_shards[name]) and not received[name]]
    if len(declared) and left_without:
        log.warning(
            "These clients have no declared %s images, and hold out training images instead: %s.",
            split,
            format_names(left_without),
        )
    return received


def _share_like_training(
    images: ImageSet, train_shards: list[Shard], held_out: Shard, rng: np.random.Generator
) -> list[Shard]:
    """Share out held-out images, each class in proportion to the clients' training images of it.

    Each client's held-out images then have its own class mix. A group, such as a patient, goes to
    one client.

    Args:
        images: The whole dataset, which knows the classes and groups.
        train_shards: Each client's training images.
        held_out: The images to share out.
        rng: Decides which image goes where.

    Returns:
        Each client's share, in the order of `train_shards`.
    """
    class_count = len(images.classes)
    counts = np.array([np.bincount(shard.labels, minlength=class_count) for shard in train_shards])
    groups = images.group_positions(held_out)
    receivers = np.empty(len(held_out), dtype=np.int64)
    for label, members in positions_by_name(held_out.majority_labels(groups)).items():
        # A class that no client trains on goes by the clients' sizes.
        weights = counts[:, label] if counts[:, label].any() else counts.sum(axis=1)
        # Systematic sampling: evenly spaced points, on a line with one interval for each client.
        bounds = np.cumsum(weights)
        points = (rng.permutation(len(members)) + rng.random()) / len(members) * bounds[-1]
        for member, point in zip(members, points, strict=True):
            receivers[groups[member]] = np.searchsorted(bounds, point, side="right")
    return [held_out[receivers == index] for index in range(len(train_shards))]
