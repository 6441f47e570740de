"""Works out which sites hold each element of a securely aggregated sum.

Sites with different networks send different tensors, or only the leading channels of a tensor.
Pairwise masks cancel only among sites that send the same elements. So the elements of the sum's
flat vector are divided into numbered groups, each with one set of sites (its "holders").
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from fednas.site.masking import UNSENT
from fednas.tensors import Layout, leading

ImagesBySite = dict[int, int]  # a site's index → how many of its images its values describe
HoldersByShape = dict[tuple[int, ...], ImagesBySite]  # the sites that hold a tensor in each shape


class Holding(NamedTuple):
    """The tensors that one site adds to a sum."""

    layout: Layout  # their names and shapes
    images: np.ndarray  # for each tensor, the images that it describes; 0 if it is not sent


class Runs(NamedTuple):
    """A run-length encoding of the group that each element of a vector belongs to."""

    groups: np.ndarray  # each run's group number, or UNSENT
    lengths: np.ndarray  # each run's number of elements

    @classmethod
    def encode(cls, group_of_element: np.ndarray) -> "Runs":
        """Run-length encode a vector of group numbers."""
        starts = np.flatnonzero(np.diff(group_of_element, prepend=UNSENT - 1))
        return cls(group_of_element[starts], np.diff(starts, append=len(group_of_element)))

    def only(self, groups: list[int]) -> "Runs":
        """Return these runs, with those outside the numbered `groups` marked as not sent."""
        return Runs(np.where(np.isin(self.groups, groups), self.groups, UNSENT), self.lengths)


class Holders:
    """The division of a sum's elements into groups with the same sites and image counts."""

    def __init__(self, layout: Layout, holdings: Mapping[int, Holding]) -> None:
        """Divide the elements into groups.

        Args:
            layout: The names and shapes of the sum's tensors.
            holdings: What each site adds to the sum, by the site's index.
        """
        self._layout = layout
        self._holdings = holdings
        self._group_numbers: dict[tuple[tuple[int, int], ...], int] = {}  # by (site, images) pairs
        self._group_of_element: torch.Tensor | None = None  # None if there is only one group
        if all(_holds_all_alike(holding, layout) for holding in holdings.values()):
            self._group_number({site: int(holdings[site].images[0]) for site in holdings})
        else:
            self._group_of_element = torch.full((sum(layout.sizes),), UNSENT, dtype=torch.int32)
            for name, holders in self._holders_by_name().items():
                self._assign_groups(layout.view(self._group_of_element, name), holders)

    @property
    def groups(self) -> list[ImagesBySite]:
        """Each group's sites with their image counts, in the order of the groups' numbers."""
        return list(map(dict, self._group_numbers))

    def runs(self, site: int | None = None) -> Runs:
        """Return the group of each element of that site's vector, or with None of the sum's."""
        if self._group_of_element is None:
            return Runs(np.zeros(1, np.int32), np.array([sum(self._layout.sizes)]))
        if site is None:
            return Runs.encode(self._group_of_element.numpy())
        regions = self._layout.regions(self._group_of_element, self._holdings[site].layout)
        return Runs.encode(torch.cat([region.flatten() for region in regions]).numpy())

    def _holders_by_name(self) -> dict[str, HoldersByShape]:
        """Map each tensor's name to the sites that send it, by the shape in which they do."""
        holders: dict[str, HoldersByShape] = defaultdict(dict)
        for site, (layout, images) in self._holdings.items():
            tensors = zip(layout.names, layout.shapes, images.tolist(), strict=True)
            for name, shape, count in tensors:
                if count:
                    holders[name].setdefault(shape, {})[site] = count
        return holders

    def _assign_groups(self, group_of_element: torch.Tensor, holders: HoldersByShape) -> None:
        """Fill in the group number of each element of one tensor.

        Args:
            group_of_element: Has the tensor's full shape, and is written in place.
            holders: The sites that send the tensor, by shape. A site with a smaller shape holds
                the leading part of each dimension.
        """
        site_sets: list[ImagesBySite] = [{}]
        set_of_element = torch.zeros_like(group_of_element, dtype=torch.int64)
        for shape, sites in holders.items():
            # Each set of sites that occurs in this region gives a new set, with `sites` added.
            region = leading(set_of_element, shape)
            old_sets, inverse = region.unique(return_inverse=True)
            region.copy_(len(site_sets) + inverse)
            site_sets += [site_sets[old] | sites for old in old_sets.tolist()]
        group_of_set = torch.full((len(site_sets),), UNSENT, dtype=torch.int32)
        for used in set_of_element.unique().tolist():
            if site_sets[used]:
                group_of_set[used] = self._group_number(site_sets[used])
        group_of_element.copy_(group_of_set[set_of_element])

    def _group_number(self, sites: ImagesBySite) -> int:
        """Return the number of the group with exactly these holders, adding it if it is new."""
        key = tuple(sorted(sites.items()))
        return self._group_numbers.setdefault(key, len(self._group_numbers))


def _holds_all_alike(holding: Holding, layout: Layout) -> bool:
    """Tell whether a site sends all of the sum's tensors (`layout`), each from as many images."""
    return holding.layout == layout and holding.images[0] > 0 and np.ptp(holding.images) == 0
