"""A search space: which networks exist, what each costs, and how one is written."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import nn

from fednas.errors import FedNASError
from fednas.models.size import count_macs
from fednas.models.space import OPERATIONS
from fednas.models.spec import NetworkSpec
from fednas.spaces.choices import Choice, Choices

Point = dict[str, Choice]  # a choice for every decision. Several points may be one genotype.


@dataclass
class Space:
    """A subclass gives `network` and `decisions`. The rest has defaults that follow from them.

    Members share weights by name: a tensor is the leading part of the largest one of its name.
    """

    # Takes a NetworkSpec and `genotype`; also `channels` and `cells`, if it asks for them.
    network: ClassVar[Callable[..., nn.Module]]

    name: str
    spec: NetworkSpec
    channels: int
    cells: int
    candidates: Sequence[str] = OPERATIONS
    _costs: dict[Any, int] = field(default_factory=dict, repr=False, compare=False)

    @property
    def decisions(self) -> Mapping[str, Sequence[Choice]]:
        """Each decision's choices, from the cheapest to the costliest."""
        raise NotImplementedError(f"{type(self).__name__} must give `decisions`")

    def genotype(self, point: Point) -> Any:
        """Equal for points that are the same network."""
        return Choices(self.name, tuple(point.items()))

    def allows(self, point: Point) -> bool:
        """False for a network that is not worth proposing."""
        return True

    def macs(self, genotype: Any) -> int:
        if genotype not in self._costs:
            with torch.random.fork_rng([]):
                self._costs[genotype] = count_macs(self.builder(genotype)(), self.spec)
        return self._costs[genotype]

    def smallest(self) -> Point:
        return {name: choices[0] for name, choices in self.decisions.items()}

    def largest(self) -> Point:
        return {name: choices[-1] for name, choices in self.decisions.items()}

    def uniform(self) -> Iterator[Point]:
        """Networks that are narrowed alike everywhere."""
        steps = max(map(len, self.decisions.values()))
        for step in range(steps):
            yield {name: each[step * len(each) // steps] for name, each in self.decisions.items()}

    def shallow(self) -> Iterator[Point]:
        """Networks that are whole up to one decision, and as small as can be after it."""
        point, largest = self.smallest(), self.largest()
        for name, choices in self.decisions.items():
            yield from (point | {name: choice} for choice in choices)
            point[name] = largest[name]

    def guesses(self, most: int) -> Iterator[Point | None]:
        """What a search within that cost should try first."""
        yield self.costliest(self.shallow(), most)
        yield self.costliest(self.uniform(), most)

    def cover(self) -> Iterator[Point]:
        """Networks that between them hold every tensor of the space."""
        yield self.largest()
        yield from self.uniform()

    def has(self, decision: str, choice: Choice) -> bool:
        return choice in self.decisions.get(decision, ())

    def require(self, genotype: Any) -> None:
        """Refuses a genotype of another space."""
        its_space = genotype.space if isinstance(genotype, Choices) else "darts"
        if its_space != self.name:
            raise FedNASError(
                f"The given genotype belongs to space={its_space!s:.40}, and this run has "
                f"space={self.name}. Use the genotype's space."
            )
        for decision, choice in genotype.items():
            if not self.has(decision, choice):
                raise FedNASError(
                    f"The given genotype has {decision!r:.40}={choice!r:.40}, which space="
                    f"{self.name} lacks in this run. Use the settings of the run that found it."
                )
        if lacking := [*self.genotype(self.smallest() | dict(genotype)).keys() - genotype.keys()]:
            raise FedNASError(f"The given genotype has no choice for {min(lacking)}. Add one.")

    def builder(self, genotype: Any) -> partial[nn.Module]:
        network = type(self).network
        asked = inspect.signature(network).parameters
        sizes = {name: getattr(self, name) for name in ("channels", "cells") if name in asked}
        return partial(network, self.spec, genotype=genotype, **sizes)

    def cost(self, point: Point) -> int:
        return self.macs(self.genotype(point))

    def costliest(self, points: Iterable[Point], most: int) -> Point | None:
        allowed = (point for point in points if self.allows(point) and self.cost(point) <= most)
        return max(allowed, key=self.cost, default=None)

    @cached_property
    def whole_cost(self) -> int:
        """Of the largest network. Budgets are shares of it."""
        return self.cost(self.largest())
