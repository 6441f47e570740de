"""Keeps exact copies of test images, and other images of their patients, out of training.

An `ImageSet` is a whole dataset, and a `Shard` is a subset of it: rows of its pixel file, with
their labels. A group is a set of images, such as a patient's, that must stay in one split. `groups`
holds a group name for each image, with "" for an image that is in none.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from fednas.data.faults import format_lines, warn
from fednas.data.images import UNGROUPED_PREFIX, ImageSet, Shard, positions_by_name
from fednas.data.labels.name_groups import name_scopes
from fednas.data.labels.spelling import unify_spellings
from fednas.errors import FedNASError

SPLITS = ("test", "val", "train")  # an image with copies stays in the first that has one
# A picture that occurs in more groups, such as an empty slice, would chain them all together.
MAX_GROUPS = 4


def remove_leaks(images: ImageSet) -> ImageSet:
    """Return the dataset with the exact copies of each image dropped, or put in one group.

    Copies are dropped if their labels differ, if the picture is held out in another split, or if it
    occurs in many groups. Groups that were guessed from file names are applied too. Data with no
    copies, and one spelling for each group, stays as it is.
    """
    everything, splits = concatenate_splits(images)
    row_count = everything.rows.max() + 1 if len(everything) else 0
    groups = np.full(row_count, "", dtype=object)
    stated_groups = None
    if images.groups is not None:
        groups = unify_spellings(images.groups, "groups")
        refuse_groups_across_splits(groups[everything.rows], splits)
        stated_groups = groups.copy()
    if images.guessed_groups is not None:
        sites = name_scopes(images.owners, len(groups))
        for row in np.flatnonzero(images.guessed_groups != ""):
            groups[row] = f"{sites[row]}/{images.guessed_groups[row]}…"

    dropped_by_reason: dict[str, list[int]] = defaultdict(list)
    links = []
    for copies in _find_copies(images, everything):
        if len(set(everything.labels[copies])) > 1:
            dropped_by_reason["have copies with another label"] += list(copies)
        elif splits[copies[0]] != "train":
            in_other_splits = copies[splits[copies] != splits[copies[0]]]
            dropped_by_reason["are copies of validation or test images"] += list(in_other_splits)
        elif len(set(groups[everything.rows[copies]]) - {""}) > MAX_GROUPS:
            dropped_by_reason["show one picture in many groups"] += list(copies)
        else:
            links.append(everything.rows[copies])
    for reason, positions in dropped_by_reason.items():
        if positions:
            warn(f"Left out {len(positions):,} images that {reason}.")
            splits[positions] = ""

    test, val, train = (everything[splits == name] for name in SPLITS)
    has_groups = images.groups is not None or images.guessed_groups is not None
    merged = merge_linked_groups(groups, links) if links or has_groups else None
    return replace(
        images, train=train, val=val, test=test, groups=merged, stated_groups=stated_groups
    )


def warn_of_copies(images: ImageSet) -> None:
    """Warn if the dataset has exact copies, for an old stored run that must keep its splits."""
    everything, _ = concatenate_splits(images)
    count = sum(len(copies) for copies in _find_copies(images, everything))
    if count:
        warn(f"{count:,} images have copies, which this run's old splits may train and test on.")


def refuse_groups_across_splits(groups: np.ndarray, splits: np.ndarray) -> None:
    """Raise an error if any group has images in more than one split.

    Args:
        groups: Each image's group name, or "".
        splits: Each image's split name.
    """
    problems = []
    for group, positions in positions_by_name(groups).items():
        spanned = sorted(set(splits[positions]))
        if group != "" and len(spanned) > 1:
            problems.append(f"{group!r} is in {' and '.join(spanned)}")
    if problems:
        raise FedNASError(
            f"All images of a group, such as a patient, must be in one split, but:\n"
            f"{format_lines(problems, '  ')}\nMove each group into one split. If each client "
            "numbers its own groups, put the client's name in their ids."
        )


def concatenate_splits(images: ImageSet) -> tuple[Shard, np.ndarray]:
    """Gather the images in the order of `SPLITS`, with the name of each one's split."""
    shards = [getattr(images, name) for name in SPLITS]
    return sum(shards, Shard.empty()), np.repeat(SPLITS, list(map(len, shards)))


def _find_copies(images: ImageSet, shard: Shard) -> Iterator[np.ndarray]:
    """Yield, for each picture that occurs more than once in the shard, its positions there."""
    assert images.contents is not None
    _, picture_of, counts = np.unique(
        images.contents[shard.rows], return_inverse=True, return_counts=True
    )
    repeated = np.flatnonzero(counts[picture_of] > 1)
    return (repeated[members] for members in positions_by_name(picture_of[repeated]).values())


def merge_linked_groups(groups: np.ndarray, links: list[np.ndarray]) -> np.ndarray:
    """Merge the groups that hold copies of one picture, and return a group name for every row.

    Args:
        groups: Each row's group name. A row with "" gets a made-up name of its own.
        links: Arrays of rows that show the same picture.
    """
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    names = [f"{UNGROUPED_PREFIX}{row}" if name == "" else name for row, name in enumerate(groups)]
    for row in chain.from_iterable(links):
        if groups[row] == "":
            names[row] = f"copies of row {row}"
    sets = DisjointSet(names)
    for first, *others in links:
        for row in others:
            sets.merge(names[first], names[row])
    return np.array([sets[name] for name in names], dtype=object)
