"""Every candidate on a few images, then the best on more (Jamieson and Talwalkar, 2016).

A candidate needs no training. Its score is the squared error of a closed-form head on validation
images, and its features are projected first, so that their sums are small.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from fednas.errors import FedNASError
from fednas.federation.channel import Channel
from fednas.federation.roster import Member
from fednas.federation.stage import Passes, Stage
from fednas.federation.state import CANDIDATES, Row, Snapshot, State
from fednas.heads.solver import HeadScore, HeadSolver
from fednas.searches.backbones.candidates import Candidates, Findings
from fednas.seeding import stream
from fednas.spaces.backbones import EARLY, is_within
from fednas.spaces.choices import Choices
from fednas.store import migrate

WIDTH = 256
KEPT, CLOSE = 2, 1.1  # a budget keeps so many, unless their error is over so many times the best's
# A few images of very many classes would rank nothing, so the search may take only some classes.
IMAGES_PER_CLASS, FEWEST_CLASSES = 16, 16

Contenders = Sequence[tuple[Choices, ...]]  # by client


class Trial(NamedTuple):
    """One candidate in one round."""

    genotype: Choices
    solver: HeadSolver
    sites: list[Member]
    passes: Passes  # without the images whose features the sites have cached


@dataclass(kw_only=True)
class Halving(Stage):
    previous: Findings
    candidates: Candidates
    images: Sequence[int]  # for training, by round

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        scored, round = [], state.round + 1
        for trial in self._trials(self._contenders(state.history), round):
            channel.macs += int(trial.passes.images) * trial.solver.macs
            scored.append(
                {
                    "point": dict(trial.genotype),
                    "images": sum(trial.solver.sample_of(site).train for site in trial.sites),
                    "scores": [score._asdict() for score in self._score(trial, channel)],
                }
            )
        if not any(candidate["scores"] for candidate in scored):
            raise FedNASError(
                "No site scored any candidate. Check the sites' logs and their weights. Sites with "
                "very few validation images need a higher val_share, or search.pick=imagenet."
            )
        row = {"clients": self.tasks_per_round - len(channel.absent), CANDIDATES: scored}
        return replace(state.latest, round=round), row

    def hand_over(self, state: State) -> Findings:
        winners = [ranked[0] for ranked in self._survivors(state.history)]
        return replace(self.previous, genotypes=winners)

    def findings(self, state: State) -> dict[str, Any]:
        space, records = self.candidates.space, []
        for row in state.history:
            for candidate in row[CANDIDATES]:
                genotype, scores = space.genotype(candidate["point"]), _scores_of(candidate)
                measured = [x for (_, its), x in self.previous.costs.items() if its == genotype]
                counted = space.facts(genotype).cost
                cost = max(measured, key=lambda cost: cost.latency_ms or 0, default=counted)
                sites = [len(score.sites) for score in scores]
                records.append(
                    {
                        "generation": row["round"],
                        "network": str(genotype),
                        "images": candidate["images"],
                        **cost.known(),
                        "error": fmean([x.error for x in scores], sites) if scores else None,
                        "val_accuracy": fmean([x.accuracy for x in scores], sites)
                        if scores
                        else None,
                    }
                )
        return {CANDIDATES: records}

    def loads(self) -> Iterator[Passes]:
        """Estimate the work, assuming that the most expensive candidates survive."""
        contenders = self._contenders(())
        for round in range(1, self.rounds + 1):
            yield from (trial.passes for trial in self._trials(contenders, round))
            contenders = [(genotype,) for genotype in self.previous.genotypes]

    def cached_images(self, genotype: Choices, sites: Sequence[Member]) -> int:
        """Count the images whose features those sites have once a winner has been through this."""
        if self._classes is not None:
            return 0
        return int(self._solver(genotype, self.rounds).passes(sites).images)

    @cached_property
    def _classes(self) -> tuple[int, ...] | None:
        """Those that the search uses, or None for all. Classes with enough images come first."""
        train, val, _ = np.sum([site.counts for site in self.candidates.members], 0)
        counts = np.where(val > 0, train, 0)  # a class without validation images ranks nothing
        wanted = max(FEWEST_CLASSES, self.images[0] // IMAGES_PER_CLASS)
        if len(counts) <= wanted:
            return None
        order = stream(self.candidates.setup.settings.seed, "classes").permutation(len(counts))
        order = order[np.argsort(-counts[order].clip(max=IMAGES_PER_CLASS), kind="stable")]
        return tuple(sorted(order[:wanted].tolist()))

    def _solver(self, genotype: Choices, round: int) -> HeadSolver:
        where = self.previous, self.name, round
        return self.candidates.solver(
            genotype, *where, self.images[round - 1], self._classes, WIDTH
        )

    def _trials(self, contenders: Contenders, round: int) -> Iterator[Trial]:
        networks = list(dict.fromkeys(genotype for ranked in contenders for genotype in ranked))
        networks.sort(key=lambda genotype: genotype["exit"] == EARLY)
        for place, genotype in enumerate(networks):
            solver = self._solver(genotype, round)
            sites = self.candidates.helpers(genotype, self.previous)
            sites = [site for site in sites if solver.sample_of(site).train]
            if self.candidates.alone:
                sites = [site for site in sites if genotype in contenders[site.index]]
            cached = self._solver(genotype, round - 1).passes(sites).images if round > 1 else 0
            # An early exit's features come with the pass for the last one.
            for earlier in networks[:place]:
                if is_within(genotype, earlier) and earlier["size"] == genotype["size"]:
                    cached = solver.passes(sites).images
            yield Trial(genotype, solver, sites, solver.passes(sites, int(cached)))

    def _score(self, trial: Trial, channel: Channel) -> list[HeadScore]:
        """Gives a score for each budget, since a choice must compare networks on the same sites."""
        solver, sites, head = trial.solver, trial.sites, None
        if self.candidates.alone or not solver.can_pool(sites):
            groups = [[site] for site in sites]
        else:
            if (head := solver.common_head(channel, sites)) is None:
                return []
            by_offers: dict[Sequence[Choices], list[Member]] = {}
            for site in sites:
                by_offers.setdefault(self.previous.offers[site.index], []).append(site)
            groups = list(by_offers.values())
        scores = [solver.score(channel, group, head) for group in groups]
        return [score for score in scores if score]

    def _contenders(self, history: Sequence[Row]) -> Contenders:
        """Later, a cheaper budget's best compete too, since more sites lend them images."""
        space, clients = self.candidates.space, self.candidates.setup.roster.clients
        if not history:
            return [
                tuple(genotype for offer in offers for genotype in space.endings(offer))
                for offers in self.previous.offers
            ]
        survivors = self._survivors(history)
        if self.candidates.alone:
            return survivors
        networks = dict.fromkeys(genotype for ranked in survivors for genotype in ranked)
        return [tuple(x for x in networks if self.previous.affords(site, x)) for site in clients]

    def _survivors(self, history: Sequence[Row]) -> Contenders:
        """The best first. Errors compare only over sites that have scored them all."""
        errors = {
            self.candidates.space.genotype(candidate["point"]): {
                tuple(score.sites): score.error for score in _scores_of(candidate)
            }
            for candidate in history[-1][CANDIDATES]
        }

        @cache
        def best_of(contenders: tuple[Choices, ...], only: int | None) -> tuple[Choices, ...]:
            scored = {genotype: errors[genotype] for genotype in contenders if errors[genotype]}
            if only is not None:
                scored = {x: {(only,): scored[x][only,]} for x in scored if (only,) in scored[x]}
            if not scored:
                return contenders[:1]
            common = set.intersection(*map(set, scored.values()))
            means = {}
            for genotype, by_group in scored.items():
                groups = sorted(common or by_group)
                means[genotype] = fmean([by_group[x] for x in groups], list(map(len, groups)))
            ranked = sorted(means, key=means.__getitem__)[:KEPT]
            return tuple(x for x in ranked if means[x] <= CLOSE * means[ranked[0]])

        return [
            best_of(contenders, client if self.candidates.alone else None)
            for client, contenders in enumerate(self._contenders(history[:-1]))
        ]


def _scores_of(candidate: Row) -> list[HeadScore]:
    return [HeadScore(**migrate.halving_score(score)) for score in candidate["scores"]]
