"""DARTS's cells (Liu et al., 2019) as a space of discrete decisions.

Each node of the normal and of the reduce cell chooses two earlier nodes as its inputs, and an
operation for each. A point is a dict of all those choices, and a genotype is the pair of cells.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import combinations
from typing import Any

from fednas.errors import FedNASError
from fednas.models.derived import DerivedNetwork
from fednas.models.space import CELL_KINDS, NODES, ZERO
from fednas.spaces.choices import Choices
from fednas.spaces.genotype import Edge, Genotype
from fednas.spaces.prices import Prices
from fednas.spaces.space import Point, Space

SLOTS = ("first", "second")  # a node's two edges
CELL_NODES = tuple(f"{kind}.{node}" for kind in CELL_KINDS for node in NODES)  # as "normal.2"


class Darts(Space):
    """The space of networks that are stacks of DARTS cells."""

    network = DerivedNetwork

    @cached_property
    def _prices(self) -> Prices:
        """The table of multiply-accumulates for each operation on each edge."""
        return Prices.of("macs", self.spec, self.channels, self.cells, self.candidates)

    @cached_property
    def _operations(self) -> list[str]:
        """The candidate operations except `none`, from the cheapest to the most expensive."""
        names = [name for name in self.candidates if name != ZERO]
        prices = dict(zip(names, self._prices.prices_of(names).sum((0, 1)), strict=True))
        return sorted(names, key=prices.__getitem__)

    @cached_property
    def decisions(self) -> dict[str, list[str]]:
        """Each node's choices: its pair of `inputs`, such as "02", and each slot's operation."""
        decisions = {}
        for cell_node in CELL_NODES:
            pairs = combinations(range(int(cell_node[-1])), len(SLOTS))
            decisions[f"{cell_node}.inputs"] = [f"{first}{second}" for first, second in pairs]
            decisions |= {f"{cell_node}.{slot}": self._operations for slot in SLOTS}
        return decisions

    def genotype(self, point: Point) -> Genotype:
        """Turn a point's choices into the normal and the reduce cell."""
        edges = [
            Edge(str(point[f"{cell_node}.{slot}"]), int(source))
            for cell_node in CELL_NODES
            for slot, source in zip(SLOTS, str(point[f"{cell_node}.inputs"]), strict=True)
        ]
        return Genotype(tuple(edges[: len(edges) // 2]), tuple(edges[len(edges) // 2 :]))

    def macs(self, genotype: Genotype) -> int:
        """Return the network's multiply-accumulates for one image, without building it."""
        return self._prices(genotype)

    def uniform(self) -> Iterator[Point]:
        """Give, for each operation, the network that has it on every edge from inputs 0 and 1."""
        return (self._point_with_only(operation, source=1) for operation in self._operations)

    def cover(self) -> Iterator[Point]:
        """Give networks that between them have every operation on every edge."""
        return (
            self._point_with_only(name, source)
            for name in self._operations
            for source in range(1, 5)
        )

    def _point_with_only(self, operation: str, source: int) -> Point:
        """Return the point with `operation` on every edge.

        Each node reads node 0 and node `source`, or its predecessor if `source` comes too late.
        """
        inputs = {
            f"{cell_node}.inputs": f"0{min(source, int(cell_node[-1]) - 1)}"
            for cell_node in CELL_NODES
        }
        return {**dict.fromkeys(self.decisions, operation), **inputs}

    def require(self, genotype: Any) -> None:
        """Raise if the genotype is another space's, or uses a user's code that is no candidate."""
        if isinstance(genotype, Choices):
            super().require(genotype)
            return
        unlisted = genotype.own_operations - set(self.candidates)
        if unlisted:
            raise FedNASError(
                f"The given genotype uses {min(unlisted)!r:.200}, and importing that runs its "
                "code. If you know that code, add it to search.candidates."
            )
