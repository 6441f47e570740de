"""Draws splits that are stratified by class, and that hardly change when images are added.

A group is a set of images, such as a patient's, that must stay in one split. A `Shard` is a subset
of the dataset: rows of its pixel file, with their labels.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fednas.data.images import Shard


class ImageGroup(NamedTuple):
    """Images of one client that stay together. A lone image is a group too."""

    name: str
    size: int
    label: int  # its rarest class, so that rare classes reach every split
    rank: bytes  # its place in an order that depends only on the group itself and the seed


def place_stratified(
    shard: Shard,
    members: Mapping[str, np.ndarray],
    split_keys: np.ndarray,
    seed: int,
    wanted: Mapping[str, int],
    placed: Mapping[str, str],
) -> dict[str, str]:
    """Choose a split for each of a client's groups.

    The groups of each class stand in the order of their hashes. The test split takes from one end
    of each such row, and validation from the other, so a new image shifts at most their borders.

    Args:
        shard: The client's images.
        members: By group, the positions of its images in the shard.
        split_keys: A number for each row of the pixel file, which identifies its image or group.
        seed: The run's seed.
        wanted: How many images each held-out split should get.
        placed: The splits that other clients have already given to groups.

    Returns:
        "train", "val" or "test" for each group in `members`.
    """
    class_sizes = Counter(shard.labels.tolist())
    groups = []
    for name, positions in members.items():
        key = split_keys[shard.rows[positions]].min()
        label = min(shard.labels[positions].tolist(), key=class_sizes.__getitem__)
        rank = hashlib.sha256(f"{seed} {key}".encode()).digest()
        groups.append(ImageGroup(name, len(positions), label, rank))
    groups.sort(key=lambda group: group.rank)

    split_of = {name: placed[name] for name in members if name in placed}
    for split, order in (("test", groups), ("val", groups[::-1])):
        if split in wanted:
            _hold_out(split, order, wanted[split] / len(shard), split_of)
    return {name: split_of.get(name, "train") for name in members}


def _hold_out(split: str, groups: list[ImageGroup], share: float, split_of: dict[str, str]) -> None:
    """Assign groups to a held-out split, until each class has given it `share` of its images.

    Args:
        split: "val" or "test".
        groups: All of one client's groups, in the order in which they are taken.
        share: The share of the client's images that the split should get.
        split_of: The split of each group that has one so far, by name. It is updated in place.
    """
    depths = _depths_in_class(split, groups, share, split_of)
    # The classes take turns in this order.
    queue = [group for group in groups if group.name in depths]
    queue.sort(key=lambda group: depths[group.name])

    wanted = share * sum(group.size for group in groups)
    held_out = sum(group.size for group in groups if split_of.get(group.name) == split)
    training_groups = Counter(
        group.label for group in groups if split_of.get(group.name, "train") == "train"
    )
    for group in queue:
        if training_groups[group.label] == 1:  # the last of its class is needed for training
            continue
        if held_out and depths[group.name] >= share and held_out + group.size / 2 >= wanted:
            break
        split_of[group.name] = split
        held_out += group.size
        training_groups[group.label] -= 1

    # Where most classes have just one group, sparing them all would leave too few to score on.
    if held_out < wanted / 2:
        spared = [group for group in queue if group.name not in split_of]
        for group in spared:
            is_last = group is spared[-1]  # one group must be left to train on
            if held_out and (is_last or held_out + group.size / 2 >= wanted):
                break
            split_of[group.name] = split
            held_out += group.size


def _depths_in_class(
    split: str, groups: list[ImageGroup], share: float, split_of: Mapping[str, str]
) -> dict[str, float]:
    """Compute, for each unassigned group, the share of its class that comes before its middle.

    Args:
        split: The held-out split that is being filled. The images already in it come first.
        groups: All of one client's groups, in the order in which they are taken.
        share: The share of the client's images that the split should get.
        split_of: The split of each group that has one so far, by name.
    """
    by_class = defaultdict(list)
    for group in groups:
        by_class[group.label].append(group)
    depths = {}
    for members in by_class.values():
        class_size = sum(group.size for group in members)
        taken = sum(group.size for group in members if split_of.get(group.name) == split)
        unassigned = [group for group in members if group.name not in split_of]
        # A group far larger than the class's share waits, so that it blocks no smaller ones.
        for group in sorted(unassigned, key=lambda group: group.size > 2 * share * class_size):
            depths[group.name] = (taken + group.size / 2) / class_size
            taken += group.size
    return depths
