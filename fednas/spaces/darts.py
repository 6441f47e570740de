"""DARTS's cells (Liu et al., 2019) as a space: each node chooses two inputs and two operations."""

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

SLOTS = ("first", "second")
PLACES = tuple(f"{kind}.{node}" for kind in CELL_KINDS for node in NODES)


class Darts(Space):
    network = DerivedNetwork

    @cached_property
    def _cost(self) -> Prices:
        return Prices.of("macs", self.spec, self.channels, self.cells, self.candidates)

    @cached_property
    def _operations(self) -> list[str]:
        names = [name for name in self.candidates if name != ZERO]
        prices = dict(zip(names, self._cost.prices_of(names).sum((0, 1)), strict=True))
        return sorted(names, key=prices.__getitem__)

    @cached_property
    def decisions(self) -> dict[str, list[str]]:
        found = {}
        for place in PLACES:
            pairs = combinations(range(int(place[-1])), len(SLOTS))
            found[f"{place}.inputs"] = [f"{first}{second}" for first, second in pairs]
            found |= {f"{place}.{slot}": self._operations for slot in SLOTS}
        return found

    def genotype(self, point: Point) -> Genotype:
        edges = [
            Edge(str(point[f"{place}.{slot}"]), int(source))
            for place in PLACES
            for slot, source in zip(SLOTS, str(point[f"{place}.inputs"]), strict=True)
        ]
        return Genotype(tuple(edges[: len(edges) // 2]), tuple(edges[len(edges) // 2 :]))

    def macs(self, genotype: Genotype) -> int:
        return self._cost(genotype)

    def uniform(self) -> Iterator[Point]:
        return (self._all(operation, source=1) for operation in self._operations)

    def cover(self) -> Iterator[Point]:
        return (self._all(name, source) for name in self._operations for source in range(1, 5))

    def _all(self, operation: str, source: int) -> Point:
        """That operation on every edge, from input 0 and from that source where a node can."""
        inputs = {f"{place}.inputs": f"0{min(source, int(place[-1]) - 1)}" for place in PLACES}
        return {**dict.fromkeys(self.decisions, operation), **inputs}

    def require(self, genotype: Any) -> None:
        if isinstance(genotype, Choices):
            return super().require(genotype)
        for name in sorted(genotype.own_operations - set(self.candidates)):
            raise FedNASError(
                f"The given genotype uses {name!r:.200}, and importing that runs its code. If you "
                "know that code, add it to search.candidates."
            )
        return None
