"""Keeps each near-copy of an image, such as a rescaled one, in the split of its original.

None is left out, as it may be a different picture that looks alike. A group is a set of images,
such as a patient's, that must stay in one split. A row is an image's index in the dataset's pixel
file, and its owner is its site.
"""

import logging
from collections import Counter
from dataclasses import replace

import numpy as np

from fednas.data.faults import warn
from fednas.data.images import UNGROUPED_PREFIX, ImageSet, positions_by_name
from fednas.data.labels.leaks import SPLITS, concatenate_splits, merge_linked_groups
from fednas.data.labels.near_copies import NEIGHBOURS, find_near_copies

MAX_JOINED = NEIGHBOURS // 2  # images or groups. A longer chain is no set of copies

log = logging.getLogger(__name__)


def group_near_copies(images: ImageSet, thumbnails: np.ndarray) -> ImageSet:
    """Return the dataset with each image and its near-copies in one group.

    Args:
        images: The dataset, which has no exact copies across its splits any more.
        thumbnails: A tiny grey version of each row's image, rows × 1 × side × side.
    """
    everything, _ = concatenate_splits(images)
    groups = np.full(len(thumbnails), "", dtype=object)
    if images.groups is not None:
        groups[everything.rows] = [
            "" if str(name).startswith(UNGROUPED_PREFIX) else name
            for name in images.groups[everything.rows]
        ]
    sites = np.full(len(thumbnails), "") if images.owners is None else images.owners
    rows = np.sort(everything.rows)
    links = _limit_chains(_find_pairs(thumbnails, rows, sites), rows, groups, sites)
    if not links:
        return images
    log.info("%s images look like copies of others, and stay in their split.", f"{len(links):,}")
    return replace(images, groups=merge_linked_groups(groups, links))


def move_groups_to_one_split(images: ImageSet) -> ImageSet:
    """Move each group that spans the user's splits into the test split, or else into validation.

    Only near-copies and groups guessed from file names can span them here. A group that the data
    states was refused for that earlier.
    """
    if images.groups is None:
        return images
    everything, splits = concatenate_splits(images)
    owners = None if images.owners is None else images.owners.copy()
    moved = 0
    for positions in positions_by_name(images.groups[everything.rows]).values():
        first = positions[0]  # in the test split if any is, or else in validation
        elsewhere = positions[splits[positions] != splits[first]]
        splits[elsewhere] = splits[first]
        if owners is not None:  # or else a site might be tested on one stray image
            owners[everything.rows[elsewhere]] = owners[everything.rows[first]]
        moved += len(elsewhere)
    if moved:
        warn(f"Moved {moved:,} images to the held-out images whose look or name they share.")
    test, val, train = (everything[splits == name] for name in SPLITS)
    return replace(images, train=train, val=val, test=test, owners=owners)


def _find_pairs(thumbnails: np.ndarray, rows: np.ndarray, sites: np.ndarray) -> list[np.ndarray]:
    """List the pairs of rows that are near-copies: first within each site, then across sites.

    Each site is searched by itself first, so that it gets the pairs that a real site would find.

    Args:
        thumbnails: A tiny grey version of every row's image.
        rows: The rows to search.
        sites: Every row's site name.
    """

    def pairs_among(rows: np.ndarray) -> list[np.ndarray]:
        """List the pairs of these rows that are near-copies, the most alike first."""
        return [rows[[pair.first, pair.second]] for pair in find_near_copies(thumbnails[rows])]

    by_site = positions_by_name(sites[rows]).values()
    pairs = [pair for positions in by_site for pair in pairs_among(rows[positions])]
    if len(by_site) > 1:
        pairs += [pair for pair in pairs_among(rows) if sites[pair[0]] != sites[pair[1]]]
    return pairs


def _limit_chains(
    pairs: list[np.ndarray], rows: np.ndarray, groups: np.ndarray, sites: np.ndarray
) -> list[np.ndarray]:
    """Select the pairs of near-copies whose groups may be merged, without forming long chains.

    A chain may join at most `MAX_JOINED` groups, and fewer at a small site, which must be left
    enough groups to split.

    Args:
        pairs: Pairs of rows, in the order in which to try them.
        rows: All rows that are in use.
        groups: Every row's group name, or "" for an image that is a group by itself.
        sites: Every row's site name.
    """
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    group_of = {
        row: f"{UNGROUPED_PREFIX}{row}" if groups[row] == "" else groups[row]
        for row in rows.tolist()
    }
    group_counts = Counter(site for site, _ in {(sites[row], group_of[row]) for row in group_of})
    chains = DisjointSet(group_of[row] for pair in pairs for row in pair)
    links = []
    for pair in pairs:
        first, second = (group_of[row] for row in pair)
        max_length = np.clip(min(group_counts[site] for site in sites[pair]) // 3, 2, MAX_JOINED)
        fits = chains.subset_size(first) + chains.subset_size(second) <= max_length
        if fits and chains.merge(first, second):
            links.append(pair)
    return links
