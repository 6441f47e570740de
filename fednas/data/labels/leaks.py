"""Keeps what a run is tested on out of its training: copies of an image, and a patient's others."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fednas.data.faults import listed, warn
from fednas.data.images import ALONE, ImageSet, Shard, positions_by_name
from fednas.data.labels.name_groups import naming_sites
from fednas.data.labels.spelling import respelled
from fednas.errors import FedNASError

SPLITS = ("test", "val", "train")  # an image with copies stays in the first that has one
MOST_GROUPS = 4  # an image that more share, such as an empty slice, would chain them all together


def without_leaks(images: ImageSet) -> ImageSet:
    """Copies are left out or grouped. Data that has none, and spells its names alike, stays."""
    every, splits = all_splits(images)
    groups = np.full(len(every) and every.rows.max() + 1, "", dtype=object)
    if images.groups is not None:
        groups = respelled(images.groups, "groups")
        refuse_torn(groups[every.rows], splits)
    stated = None if images.groups is None else groups.copy()
    if images.guessed_groups is not None:
        sites = naming_sites(images.owners, len(groups))
        for row in np.flatnonzero(images.guessed_groups != ""):
            groups[row] = f"{sites[row]}/{images.guessed_groups[row]}…"
    left_out: dict[str, list[int]] = defaultdict(list)
    links = []
    for copies in _copies(images, every):
        if len(set(every.labels[copies])) > 1:
            left_out["have copies with another label"] += list(copies)
        elif splits[copies[0]] != "train":
            later = copies[splits[copies] != splits[copies[0]]]
            left_out["are copies of validation or test images"] += list(later)
        elif len(set(groups[every.rows[copies]]) - {""}) > MOST_GROUPS:
            left_out["show one picture in many groups"] += list(copies)
        else:
            links.append(every.rows[copies])
    for reason, positions in left_out.items():
        if positions:
            warn(f"Left out {len(positions):,} images that {reason}.")
            splits[positions] = ""
    test, val, train = (every[splits == name] for name in SPLITS)
    has_groups = images.groups is not None or images.guessed_groups is not None
    joined = joined_groups(groups, links) if links or has_groups else None
    return replace(images, train=train, val=val, test=test, groups=joined, stated_groups=stated)


def warn_of_copies(images: ImageSet) -> None:
    if count := sum(map(len, _copies(images, all_splits(images)[0]))):
        warn(f"{count:,} images have copies, which this run's old splits may train and test on.")


def refuse_torn(groups: np.ndarray, splits: np.ndarray) -> None:
    spans = {name: sorted(set(splits[each])) for name, each in positions_by_name(groups).items()}
    if torn := [f"{g!r} is in {' and '.join(s)}" for g, s in spans.items() if g != "" and s[1:]]:
        raise FedNASError(
            f"All images of a group, such as a patient, must be in one split, but:\n"
            f"{listed(torn, '  ')}\nMove each group into one split. If each client numbers its "
            "own groups, put the client's name in their ids."
        )


def all_splits(images: ImageSet) -> tuple[Shard, np.ndarray]:
    """Gather the images in the order of `SPLITS`, with the name of each one's split."""
    shards = [getattr(images, name) for name in SPLITS]
    return sum(shards, Shard.empty()), np.repeat(SPLITS, list(map(len, shards)))


def _copies(images: ImageSet, shard: Shard) -> Iterator[np.ndarray]:
    """The positions in the shard of each image that occurs more than once."""
    assert images.contents is not None
    _, kinds, counts = np.unique(images.contents[shard.rows], False, True, True)
    repeated = np.flatnonzero(counts[kinds] > 1)
    return (repeated[each] for each in positions_by_name(kinds[repeated]).values())


def joined_groups(groups: np.ndarray, links: list[np.ndarray]) -> np.ndarray:
    """A name for every row. The groups that hold copies of one image become one."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    names = [f"{ALONE}{row}" if name == "" else name for row, name in enumerate(groups)]
    for row in (row for rows in links for row in rows if groups[row] == ""):
        names[row] = f"copies of row {row}"
    sets = DisjointSet(names)
    for first, *others in links:
        for row in others:
            sets.merge(names[first], names[row])
    return np.array([sets[name] for name in names], dtype=object)
