"""A search space: which networks exist, what each costs, and how one is written.

A space is a list of decisions, such as a layer's width. A point makes a choice for each, and a
genotype is the hashable description of the network that results. Costs are multiply-accumulates
(MACs) for one image.
"""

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
    """The base of search spaces. A subclass needs to give only `network` and `decisions`.

    Its networks share weights by name: a tensor is the leading part of the largest of that name.
    """

    # Takes a NetworkSpec and `genotype`; also `channels` and `cells`, if it asks for them.
    network: ClassVar[Callable[..., nn.Module]]

    name: str
    spec: NetworkSpec  # the images' shape, the number of classes and the kind of norm
    channels: int  # the first cells' width, in a space of cells
    cells: int  # their number
    candidates: Sequence[str] = OPERATIONS  # the operations, in DARTS's space
    _costs: dict[Any, int] = field(default_factory=dict, repr=False, compare=False)

    @property
    def decisions(self) -> Mapping[str, Sequence[Choice]]:
        """Each decision's choices by its name, from the cheapest to the most expensive."""
        raise NotImplementedError(f"{type(self).__name__} must give `decisions`")

    def genotype(self, point: Point) -> Any:
        """Return the point's genotype, which is equal for points that are the same network."""
        return Choices(self.name, tuple(point.items()))

    def allows(self, point: Point) -> bool:
        """Tell whether a search may propose this network. By default all are allowed."""
        return True

    def macs(self, genotype: Any) -> int:
        """Count the genotype's MACs by building its network, and cache the result."""
        if genotype not in self._costs:
            with torch.random.fork_rng([]):
                self._costs[genotype] = count_macs(self.builder(genotype)(), self.spec)
        return self._costs[genotype]

    def smallest(self) -> Point:
        """Return the point with the cheapest choice for every decision."""
        return {name: choices[0] for name, choices in self.decisions.items()}

    def largest(self) -> Point:
        """Return the point with the most expensive choice for every decision."""
        return {name: choices[-1] for name, choices in self.decisions.items()}

    def uniform(self) -> Iterator[Point]:
        """Yield the networks whose choices all stand equally far along their lists."""
        steps = max(map(len, self.decisions.values()))
        for step in range(steps):
            yield {
                name: choices[step * len(choices) // steps]
                for name, choices in self.decisions.items()
            }

    def shallow(self) -> Iterator[Point]:
        """Yield the networks that are largest up to one decision, and smallest after it."""
        point = self.smallest()
        largest = self.largest()
        for name, choices in self.decisions.items():
            yield from (point | {name: choice} for choice in choices)
            point[name] = largest[name]

    def guesses(self, max_macs: int) -> Iterator[Point | None]:
        """Yield the networks for a search to try first, or None where a kind has none that fits.

        Args:
            max_macs: The budget in MACs.
        """
        yield self.costliest(self.shallow(), max_macs)
        yield self.costliest(self.uniform(), max_macs)

    def cover(self) -> Iterator[Point]:
        """Yield networks that between them hold every tensor of the space."""
        yield self.largest()
        yield from self.uniform()

    def has(self, decision: str, choice: Choice) -> bool:
        """Tell whether the space has a decision of that name, with that choice."""
        return choice in self.decisions.get(decision, ())

    def require(self, genotype: Any) -> None:
        """Raise unless the genotype, such as one from a user's file, belongs to this space."""
        genotype_space = genotype.space if isinstance(genotype, Choices) else "darts"
        if genotype_space != self.name:
            raise FedNASError(
                f"The given genotype belongs to space={genotype_space!s:.40}, and this run has "
                f"space={self.name}. Use the genotype's space."
            )
        for decision, choice in genotype.items():
            if not self.has(decision, choice):
                raise FedNASError(
                    f"The given genotype has {decision!r:.40}={choice!r:.40}, which space="
                    f"{self.name} lacks in this run. Use the settings of the run that found it."
                )
        completed = self.genotype(self.smallest() | dict(genotype))
        lacking = completed.keys() - genotype.keys()
        if lacking:
            raise FedNASError(f"The given genotype has no choice for {min(lacking)}. Add one.")

    def builder(self, genotype: Any) -> partial[nn.Module]:
        """Return a function without arguments that builds the genotype's network."""
        network = type(self).network
        accepted = inspect.signature(network).parameters
        sizes = {name: getattr(self, name) for name in ("channels", "cells") if name in accepted}
        return partial(network, self.spec, genotype=genotype, **sizes)

    def cost(self, point: Point) -> int:
        """Return the MACs of the point's network."""
        return self.macs(self.genotype(point))

    def costliest(self, points: Iterable[Point], max_macs: int) -> Point | None:
        """Return the most expensive allowed point within `max_macs`, or None if there is none."""
        allowed = (point for point in points if self.allows(point) and self.cost(point) <= max_macs)
        return max(allowed, key=self.cost, default=None)

    @cached_property
    def whole_cost(self) -> int:
        """The MACs of the largest network, of which a budget may be given as a share."""
        return self.cost(self.largest())
