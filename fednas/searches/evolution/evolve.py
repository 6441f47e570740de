"""Evolutionary search: for each budget, score candidates on clients and mutate the best.

A candidate inherits its weights and gets a closed-form head. Its score is that head's squared error
on validation images, which few images estimate more steadily than they do an accuracy.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fednas.errors import FedNASError
from fednas.federation.channel import Channel
from fednas.federation.roster import Member
from fednas.federation.stage import Load, Passes, Stage, StageResult
from fednas.federation.state import CANDIDATES, Row, Snapshot, State
from fednas.heads.solver import HeadScore, HeadSolver
from fednas.models.skeleton import FEWEST_WITH_NORMAL_CELL
from fednas.searches.evolution.trial import trial_request, trial_weights
from fednas.seeding import stream
from fednas.spaces import picking
from fednas.spaces.darts import Darts
from fednas.spaces.space import Point, Space

PARENTS = 2
SMALL_BUDGET = 0.25
TRIES = 30  # for each candidate, to come upon one that is new


class Tier(NamedTuple):
    """The clients of one budget, who pool their scores."""

    macs: int
    clients: Sequence[Member]


@dataclass(kw_only=True)
class Evolution(Stage):
    seed: int
    population: int
    fill: float  # the least share of its budget that a candidate uses
    space: Space
    budgets: Sequence[int]  # by client
    tiers: Sequence[Tier]
    trial_epochs: int  # of training a candidate before it is scored
    trial_images: int  # that a client spends on that
    solver: Callable[[Any], HeadSolver]  # for a genotype

    def population_of(self, tier: Tier) -> int:
        """A large budget has expensive candidates and little to gain, so it gets fewer."""
        fewer = math.ceil(self.population * SMALL_BUDGET * self.space.whole_cost / tier.macs)
        return min(self.population, max(2, fewer))

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        """One candidate at a time, so that memory does not grow with their number."""
        candidates, round = list[Row](), state.round + 1
        for tier in self.tiers:
            for point in self.proposals(tier, state):
                solver = self.solver(self.space.genotype(point))
                solver = replace(solver, round=round, name=f"{len(candidates)}-{solver.name}")
                score = self._score(solver, tier, channel)
                facts: Row = {"budget_macs": tier.macs, "macs": self.space.cost(point)}
                facts["error"] = score.error if score else None
                if score and len(score.sites) < len(tier.clients):
                    facts["missing_scores"] = len(tier.clients) - len(score.sites)
                candidates.append(facts | {"point": point})
        clients = sum(len(tier.clients) for tier in self.tiers) - len(channel.absent)
        return replace(state.latest, round=round), {"clients": clients, CANDIDATES: candidates}

    def hand_over(self, state: State) -> StageResult:
        if all(each["error"] is None for row in state.history for each in row[CANDIDATES]):
            raise FedNASError(
                "No candidate of the search had finite features, or enough validation images for "
                "a score. Lower lr, check the pretrained weights, or raise val_share."
            )
        winners = {tier.macs: _ranked(state, tier)[0]["point"] for tier in self.tiers}
        genotypes = {most: self.space.genotype(point) for most, point in winners.items()}
        return replace(self.previous, genotypes=[genotypes[most] for most in self.budgets])

    def findings(self, state: State) -> dict[str, Any]:
        candidates = []
        for row in state.history:
            for each in map(dict, row[CANDIDATES]):
                network = str(self.space.genotype(each.pop("point")))
                candidates.append({"generation": row["round"], **each, "network": network})
        if isinstance(self.space, Darts) and self.space.cells < FEWEST_WITH_NORMAL_CELL:
            return {"unsearched_cells": ["normal"], CANDIDATES: candidates}
        return {CANDIDATES: candidates}

    def loads(self) -> Iterator[Load | Passes]:
        for tier in self.tiers:
            first, candidates = tier.clients[0], self.rounds * self.population_of(tier)
            solver = self.solver(self.previous.genotypes[first.index])
            yield solver.passes(tier.clients).times(candidates)
            training = trial_request(solver, first, 1, solver.weights, self.trial_images)
            yield Load(training, tier.clients, candidates * self.trial_epochs)

    def proposals(self, tier: Tier, state: State) -> list[Point]:
        """Fewer than the population once a small space runs out of networks."""
        seen = {self.space.genotype(each["point"]) for each in _ranked(state, tier)}
        new: dict[Any, Point] = {}
        for point in self._ideas(tier, state):
            if (genotype := self.space.genotype(point)) not in seen:
                new.setdefault(genotype, point)
            if len(new) == self.population_of(tier):
                break
        return list(new.values())

    def _score(self, solver: HeadSolver, tier: Tier, channel: Channel) -> HeadScore | None:
        weights = trial_weights(channel, solver, tier.clients, self.trial_epochs, self.trial_images)
        solver = replace(solver, weights=weights)
        channel.macs += round(solver.passes(tier.clients).images) * solver.macs
        if not solver.can_pool(tier.clients):
            return solver.score(channel, tier.clients, None)  # the one site solves it at home
        head = solver.common_head(channel, tier.clients)
        return solver.score(channel, tier.clients, head) if head else None

    def _ideas(self, tier: Tier, state: State) -> Iterator[Point]:
        space, most, least = self.space, tier.macs, self.fill * tier.macs
        rng = stream(self.seed, "evolution", most, state.round)
        parents = [x["point"] for x in _ranked(state, tier)[:PARENTS] if x["error"] is not None]
        if not parents:
            yield from (each for each in space.guesses(most) if each and space.cost(each) >= least)
        for _ in range(TRIES * self.population):
            if parents:
                yield picking.mutated(space, parents[rng.integers(len(parents))], least, most, rng)
            else:
                yield picking.drawn(space, least, most, rng)


def _ranked(state: State, tier: Tier) -> list[Row]:
    """The best first. Errors compare only among candidates that as many clients have scored."""
    tried = (x for row in state.history for x in row[CANDIDATES] if x["budget_macs"] == tier.macs)
    return sorted(tried, key=lambda x: (x["error"] is None, x.get("missing_scores", 0), x["error"]))
