"""Evolutionary search: for each budget, score candidates on clients and mutate the best.

A candidate inherits its weights and gets a closed-form head. Its score is that head's squared error
on validation images, which few images estimate more steadily than they do an accuracy.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fednas.data.splits import Client
from fednas.errors import FedNASError
from fednas.federation.preparation import Preparation
from fednas.federation.probing import Prober
from fednas.federation.ridge import solve
from fednas.federation.state import CANDIDATES, Row, Shelf, State
from fednas.federation.tasks import Execute, FeatureSums
from fednas.seeding import stream
from fednas.spaces import picking
from fednas.spaces.space import Point, Space
from fednas.tensors import Tensors

PARENTS = 2
SMALL_BUDGET = 0.25
TRIES = 30  # for each candidate, to come upon one that is new


class Tier(NamedTuple):
    """The clients of one budget, who pool their scores."""

    macs: int
    clients: Sequence[Client]


@dataclass
class Evolution(Preparation):
    name = "evolution"

    rounds: int
    population: int
    fill: float  # the least share of its budget that a candidate uses
    space: Space
    tiers: Sequence[Tier]
    prober: Prober

    @property
    def tasks_per_round(self) -> int:
        visits = sum(self.population_of(tier) * len(tier.clients) for tier in self.tiers)
        return visits * (1 + self.prober.trial_epochs)

    def population_of(self, tier: Tier) -> int:
        """A large budget has the dearest candidates and the least to gain, so it gets fewer."""
        fewer = math.ceil(self.population * SMALL_BUDGET * self.space.whole_cost / tier.macs)
        return min(self.population, max(2, fewer))

    def round(self, state: State, execute: Execute, shelf: Shelf) -> tuple[Tensors, Row]:
        space = self.space
        proposed = [(tier, point) for tier in self.tiers for point in self.proposals(tier, state)]
        questions = [(space.builder(space.genotype(p)), tier.clients) for tier, p in proposed]
        errors = list(map(_error, self.prober.pooled(questions, state.round + 1, execute)))
        candidates = [
            {"budget_macs": tier.macs, "macs": space.cost(point), "error": error, "point": point}
            for (tier, point), error in zip(proposed, errors, strict=True)
        ]
        clients = {client.index for tier, _ in proposed for client in tier.clients}
        return state.latest.shared, {"clients": len(clients), CANDIDATES: candidates}

    def proposals(self, tier: Tier, state: State) -> list[Point]:
        """Fewer than the population once a small space runs out of networks."""
        seen = {self.space.genotype(each["point"]) for each in _tried(state, tier.macs)}
        new: dict[Any, Point] = {}
        for point in self._ideas(tier, state):
            if (genotype := self.space.genotype(point)) not in seen:
                new.setdefault(genotype, point)
            if len(new) == self.population_of(tier):
                break
        return list(new.values())

    def _ideas(self, tier: Tier, state: State) -> Iterator[Point]:
        space, most, least = self.space, tier.macs, self.fill * tier.macs
        rng = stream(self.prober.seed, "evolution", most, state.round)
        parents = [each["point"] for each in _ranked(state, most)[:PARENTS]]
        if not parents:
            yield from (each for each in space.guesses(most) if each and space.cost(each) >= least)
        for _ in range(TRIES * self.population):
            if parents:
                yield picking.mutated(space, parents[rng.integers(len(parents))], least, most, rng)
            else:
                yield picking.drawn(space, least, most, rng)


def winner(state: State, budget_macs: int) -> Point:
    if not (ranked := _ranked(state, budget_macs)):
        raise FedNASError(
            "No candidate of the search had finite features. Lower lr, or check the "
            "pretrained weights."
        )
    return ranked[0]["point"]


def _tried(state: State, budget_macs: int) -> list[Row]:
    candidates = (each for row in state.history for each in row[CANDIDATES])
    return [each for each in candidates if each["budget_macs"] == budget_macs]


def _ranked(state: State, budget_macs: int) -> list[Row]:
    scored = (each for each in _tried(state, budget_macs) if each["error"] is not None)
    return sorted(scored, key=lambda each: each["error"])


def _error(answer: FeatureSums) -> float | None:
    assert answer.val is not None
    finite = answer.train.is_finite() and answer.val.is_finite()
    return solve(answer.train).error(answer.val) if finite else None
