"""Keeps a near-copy in the split of its original. None is left out: it may be another picture."""

import logging
from collections import Counter
from dataclasses import replace

import numpy as np

from fednas.data.faults import warn
from fednas.data.images import ALONE, ImageSet, positions_by_name
from fednas.data.labels.leaks import SPLITS, all_splits, joined_groups
from fednas.data.labels.near_copies import NEIGHBOURS, near_copies

MOST_JOINED = NEIGHBOURS // 2  # images or groups. A longer chain is no set of copies

log = logging.getLogger(__name__)


def with_near_copies_joined(images: ImageSet, thumbnails: np.ndarray) -> ImageSet:
    """Make one group of each image and its near-copies.

    Args:
        images: Without exact copies across their splits.
        thumbnails: One for each row of the pixel file.
    """
    every, _ = all_splits(images)
    groups = np.full(len(thumbnails), "", dtype=object)
    if images.groups is not None:
        groups[every.rows] = [
            "" if str(name).startswith(ALONE) else name for name in images.groups[every.rows]
        ]
    sites = np.full(len(thumbnails), "") if images.owners is None else images.owners
    rows = np.sort(every.rows)
    links = _short_chains(_pairs(thumbnails, rows, sites), rows, groups, sites)
    if not links:
        return images
    log.info("%s images look like copies of others, and stay in their split.", f"{len(links):,}")
    return replace(images, groups=joined_groups(groups, links))


def with_groups_whole(images: ImageSet) -> ImageSet:
    """Move a group that spans declared splits into the test split, or else into validation.

    Only look-alikes and guesses from names can span them here: a stated group is refused for it.
    """
    if images.groups is None:
        return images
    every, splits = all_splits(images)
    owners = None if images.owners is None else images.owners.copy()
    moved = 0
    for positions in positions_by_name(images.groups[every.rows]).values():
        first = positions[0]  # in the test split if any is, or else in validation
        strays = positions[splits[positions] != splits[first]]
        splits[strays] = splits[first]
        if owners is not None:  # or else a site might be tested on one stray image
            owners[every.rows[strays]] = owners[every.rows[first]]
        moved += len(strays)
    if moved:
        warn(f"Moved {moved:,} images to the held-out images whose look or name they share.")
    test, val, train = (every[splits == name] for name in SPLITS)
    return replace(images, train=train, val=val, test=test, owners=owners)


def _pairs(thumbnails: np.ndarray, rows: np.ndarray, sites: np.ndarray) -> list[np.ndarray]:
    """First the pairs that each site would find by itself, as a real one does, then the others."""

    def among(rows: np.ndarray) -> list[np.ndarray]:
        return [rows[[pair.first, pair.second]] for pair in near_copies(thumbnails[rows])]

    by_site = positions_by_name(sites[rows]).values()
    pairs = [pair for positions in by_site for pair in among(rows[positions])]
    if len(by_site) > 1:
        pairs += [pair for pair in among(rows) if sites[pair[0]] != sites[pair[1]]]
    return pairs


def _short_chains(
    pairs: list[np.ndarray], rows: np.ndarray, groups: np.ndarray, sites: np.ndarray
) -> list[np.ndarray]:
    """Keep the pairs that join two groups, as long as every site is left enough to split."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    units = {row: f"{ALONE}{row}" if groups[row] == "" else groups[row] for row in rows.tolist()}
    unit_counts = Counter(site for site, _ in {(sites[row], units[row]) for row in units})
    chains = DisjointSet(units[row] for pair in pairs for row in pair)
    links = []
    for pair in pairs:
        first, second = (units[row] for row in pair)
        longest = np.clip(min(unit_counts[site] for site in sites[pair]) // 3, 2, MOST_JOINED)
        fits = chains.subset_size(first) + chains.subset_size(second) <= longest
        if fits and chains.merge(first, second):
            links.append(pair)
    return links
