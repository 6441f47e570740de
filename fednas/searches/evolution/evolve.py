"""Evolutionary search: for each budget, score candidates on clients and mutate the best.

A candidate inherits its weights and gets a closed-form (ridge regression) head. Its score is that
head's squared error on validation images, which few images estimate more steadily than an accuracy.

A point is a set of choices in the search space, and a genotype is the architecture that they give.
A `State` holds the generations so far, and a `Channel` sends tasks to the clients.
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

PARENTS = 2  # the best candidates of a budget, which are mutated
SMALL_BUDGET = 0.25  # of the largest network's cost; larger budgets get fewer candidates
TRIES = 30  # draws for each candidate, to find one that is new


class Tier(NamedTuple):
    """One budget, in multiply-accumulates, and the clients that score its candidates."""

    macs: int
    clients: Sequence[Member]


@dataclass(kw_only=True)
class Evolution(Stage):
    """The stage of the evolutionary search. Each of its rounds is a generation."""

    seed: int
    population: int
    fill: float  # the least share of its budget that a candidate uses
    space: Space
    budgets: Sequence[int]  # each client's, in multiply-accumulates
    tiers: Sequence[Tier]
    trial_epochs: int  # of training a candidate before it is scored
    trial_images: int  # that a client spends on that
    solver: Callable[[Any], HeadSolver]  # makes the solver of a genotype's head

    def population_of(self, tier: Tier) -> int:
        """Count the candidates that one budget gets in each generation.

        A large budget has expensive candidates and little to gain, so it gets fewer.
        """
        fewer = math.ceil(self.population * SMALL_BUDGET * self.space.whole_cost / tier.macs)
        return min(self.population, max(2, fewer))

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        """Propose and score one generation. Return the unchanged model, and the candidates' scores.

        Candidates are scored one at a time, so memory does not grow with their number.
        """
        candidates: list[Row] = []
        round = state.round + 1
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
        """Pass the best genotype within each client's budget to the next stage."""
        if all(candidate["error"] is None for candidate in _candidates(state)):
            raise FedNASError(
                "No candidate of the search had finite features, or enough validation images for "
                "a score. Lower lr, check the pretrained weights, or raise val_share."
            )
        winners = {tier.macs: _ranked(state, tier)[0]["point"] for tier in self.tiers}
        genotypes = {macs: self.space.genotype(point) for macs, point in winners.items()}
        return replace(self.previous, genotypes=[genotypes[macs] for macs in self.budgets])

    def findings(self, state: State) -> dict[str, Any]:
        """Return this stage's fields of results.json: every candidate, with its score."""
        candidates = []
        for row in state.history:
            for candidate in map(dict, row[CANDIDATES]):
                network = str(self.space.genotype(candidate.pop("point")))
                candidates.append({"generation": row["round"], **candidate, "network": network})
        if isinstance(self.space, Darts) and self.space.cells < FEWEST_WITH_NORMAL_CELL:
            return {"unsearched_cells": ["normal"], CANDIDATES: candidates}
        return {CANDIDATES: candidates}

    def loads(self) -> Iterator[Load | Passes]:
        """List the work of scoring and training all candidates, for the forecast of the time."""
        for tier in self.tiers:
            first = tier.clients[0]
            candidates = self.rounds * self.population_of(tier)
            solver = self.solver(self.previous.genotypes[first.index])
            yield solver.passes(tier.clients).times(candidates)
            training = trial_request(solver, first, 1, solver.weights, self.trial_images)
            yield Load(training, tier.clients, candidates * self.trial_epochs)

    def proposals(self, tier: Tier, state: State) -> list[Point]:
        """Propose one budget's next generation, from candidates that were not tried yet.

        There are fewer than the population once a small space runs out of networks.
        """
        seen = {self.space.genotype(candidate["point"]) for candidate in _ranked(state, tier)}
        new: dict[Any, Point] = {}
        for point in self._draw_points(tier, state):
            genotype = self.space.genotype(point)
            if genotype not in seen:
                new.setdefault(genotype, point)
            if len(new) == self.population_of(tier):
                break
        return list(new.values())

    def _score(self, solver: HeadSolver, tier: Tier, channel: Channel) -> HeadScore | None:
        """Train a candidate briefly, solve its head, and score it on one budget's clients.

        Args:
            solver: Solves the head of the candidate's network.
            tier: The budget and its clients.
            channel: Sends the tasks.

        Returns:
            The validation score, or None if the clients gave none.
        """
        weights = trial_weights(channel, solver, tier.clients, self.trial_epochs, self.trial_images)
        solver = replace(solver, weights=weights)
        channel.macs += round(solver.passes(tier.clients).images) * solver.macs
        if not solver.can_pool(tier.clients):
            return solver.score(channel, tier.clients, None)  # the one site solves it at home
        head = solver.common_head(channel, tier.clients)
        return solver.score(channel, tier.clients, head) if head else None

    def _draw_points(self, tier: Tier, state: State) -> Iterator[Point]:
        """Yield points within one budget, perhaps with repeats: mutations of the best so far.

        The first generation has the space's own guesses, and then random points.
        """
        space = self.space
        max_macs = tier.macs
        min_macs = self.fill * tier.macs
        rng = stream(self.seed, "evolution", max_macs, state.round)
        best = _ranked(state, tier)[:PARENTS]
        parents = [candidate["point"] for candidate in best if candidate["error"] is not None]
        if not parents:
            for guess in space.guesses(max_macs):
                if guess and space.cost(guess) >= min_macs:
                    yield guess
        for _ in range(TRIES * self.population):
            if parents:
                parent = parents[rng.integers(len(parents))]
                yield picking.mutate(space, parent, min_macs, max_macs, rng)
            else:
                yield picking.draw_network(space, min_macs, max_macs, rng)


def _candidates(state: State) -> list[Row]:
    """List the records of all candidates that were scored so far."""
    return [candidate for row in state.history for candidate in row[CANDIDATES]]


def _ranked(state: State, tier: Tier) -> list[Row]:
    """List the records of one budget's candidates so far, the best first."""

    def rank(candidate: Row) -> tuple[bool, int, float | None]:
        # Errors compare only among candidates that equally many clients have scored.
        error = candidate["error"]
        return error is None, candidate.get("missing_scores", 0), error

    tried = [record for record in _candidates(state) if record["budget_macs"] == tier.macs]
    return sorted(tried, key=rank)
