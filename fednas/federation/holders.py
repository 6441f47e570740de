"""Which sites hold each element of a sum. Masks cancel only among the same holders."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from fednas.site.masking import UNSENT
from fednas.tensors import Layout, leading

ImagesBySite = dict[int, int]


class Holding(NamedTuple):
    """What one site has for a sum."""

    layout: Layout
    images: np.ndarray  # behind each tensor; 0 for one that it does not send


class Runs(NamedTuple):
    """A vector's elements, as runs that belong to one group."""

    groups: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, group_of_element: np.ndarray) -> "Runs":
        starts = np.flatnonzero(np.diff(group_of_element, prepend=UNSENT - 1))
        return cls(group_of_element[starts], np.diff(starts, append=len(group_of_element)))

    def only(self, groups: list[int]) -> "Runs":
        """Mark all other groups as unsent."""
        return Runs(np.where(np.isin(self.groups, groups), self.groups, UNSENT), self.lengths)


class Holders:
    """Divides a sum's elements into groups that have the same sites and images behind them."""

    def __init__(self, layout: Layout, holdings: Mapping[int, Holding]) -> None:
        self._layout, self._holdings = layout, holdings
        self._numbers: dict[tuple[tuple[int, int], ...], int] = {}
        self._group_of_element: torch.Tensor | None = None
        if all(_holds_all_alike(holding, layout) for holding in holdings.values()):
            self._number({site: int(holdings[site].images[0]) for site in holdings})
        else:
            self._group_of_element = torch.full((sum(layout.sizes),), UNSENT, dtype=torch.int32)
            for name, shapes in self._holders_by_name().items():
                self._divide(layout.view(self._group_of_element, name), shapes)

    @property
    def groups(self) -> list[ImagesBySite]:
        return list(map(dict, self._numbers))

    def runs(self, site: int | None = None) -> Runs:
        """Give the groups along one site's vector, or along the whole sum's."""
        if self._group_of_element is None:
            return Runs(np.zeros(1, np.int32), np.array([sum(self._layout.sizes)]))
        if site is None:
            return Runs.of(self._group_of_element.numpy())
        regions = self._layout.regions(self._group_of_element, self._holdings[site].layout)
        return Runs.of(torch.cat([region.flatten() for region in regions]).numpy())

    def _holders_by_name(self) -> dict[str, dict[tuple[int, ...], ImagesBySite]]:
        holders: dict[str, dict[tuple[int, ...], ImagesBySite]] = defaultdict(dict)
        for site, (layout, images) in self._holdings.items():
            for name, shape, count in zip(
                layout.names, layout.shapes, images.tolist(), strict=True
            ):
                if count:
                    holders[name].setdefault(shape, {})[site] = count
        return holders

    def _divide(self, tensor: torch.Tensor, shapes: dict[tuple[int, ...], ImagesBySite]) -> None:
        """A narrower network holds the leading part of a wider one's tensor."""
        memberships: list[ImagesBySite] = [{}]
        membership_of = torch.zeros_like(tensor, dtype=torch.int64)
        for shape, sites in shapes.items():
            region = leading(membership_of, shape)
            before, places = region.unique(return_inverse=True)
            region.copy_(len(memberships) + places)
            memberships += [memberships[earlier] | sites for earlier in before.tolist()]
        numbers = torch.full((len(memberships),), UNSENT, dtype=torch.int32)
        for used in membership_of.unique().tolist():
            if memberships[used]:
                numbers[used] = self._number(memberships[used])
        tensor.copy_(numbers[membership_of])

    def _number(self, sites: ImagesBySite) -> int:
        return self._numbers.setdefault(tuple(sorted(sites.items())), len(self._numbers))


def _holds_all_alike(holding: Holding, layout: Layout) -> bool:
    return holding.layout == layout and holding.images[0] > 0 and np.ptp(holding.images) == 0
