"""Successive halving: score every candidate on a few images, and then the best on more.

The method is Jamieson and Talwalkar's (2016). A candidate needs no training. Its score is the
squared error of a closed-form head on validation images, and its features are projected first, so
that their sums are small.

A genotype (`Choices`) names a pretrained architecture, an image size and an exit: the last layer,
or an earlier one. A `State` holds the stage's history, with one `Row` of scores for each round, and
a `Channel` sends tasks to the sites.
"""

from collections.abc import Iterator, Mapping, Sequence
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

WIDTH = 256  # to which wider features are projected
KEPT = 2  # the most candidates of a budget that survive a round
CLOSE = 1.1  # a survivor's error is at most this many times the best one's
# A few images of very many classes would rank nothing, so the search may take only some classes.
IMAGES_PER_CLASS, FEWEST_CLASSES = 16, 16

Contenders = Sequence[tuple[Choices, ...]]  # for each client, the networks that it may still get
Errors = dict[tuple[int, ...], float]  # a network's mean error, by the indices of the scoring sites


class CandidateTrial(NamedTuple):
    """One candidate in one round."""

    genotype: Choices
    solver: HeadSolver
    sites: list[Member]
    passes: Passes  # without the images whose features the sites have cached


@dataclass(kw_only=True)
class Halving(Stage):
    """The stage that picks each client's network by successive halving."""

    previous: Findings
    candidates: Candidates
    images: Sequence[int]  # the training images of all sites together, for each round

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        """Score the remaining candidates. Return the advanced snapshot, and a row of scores."""
        scored = []
        round = state.round + 1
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
        """Pass each client's best network to the next stage."""
        winners = [ranked[0] for ranked in self._survivors(state.history)]
        return replace(self.previous, genotypes=winners)

    def findings(self, state: State) -> dict[str, Any]:
        """Return this stage's fields of results.json: each round's candidates and scores."""
        records = [
            {"generation": row["round"], **self._describe(candidate)}
            for row in state.history
            for candidate in row[CANDIDATES]
        ]
        return {CANDIDATES: records}

    def _describe(self, candidate: Row) -> dict[str, Any]:
        """Turn a candidate's stored scores into its name, cost and means over all sites."""
        space = self.candidates.space
        genotype = space.genotype(candidate["point"])
        measured = [
            cost for (_, network), cost in self.previous.costs.items() if network == genotype
        ]
        counted = space.facts(genotype).cost
        slowest = max(measured, key=lambda cost: cost.latency_ms or 0, default=counted)

        scores = _scores_of(candidate)
        error = accuracy = None
        if scores:
            site_counts = [len(score.sites) for score in scores]
            error = fmean([score.error for score in scores], site_counts)
            accuracy = fmean([score.accuracy for score in scores], site_counts)
        return {
            "network": str(genotype),
            "images": candidate["images"],
            **slowest.known(),
            "error": error,
            "val_accuracy": accuracy,
        }

    def loads(self) -> Iterator[Passes]:
        """Estimate the work, assuming that the most expensive candidates survive."""
        contenders = self._contenders(())
        for round in range(1, self.rounds + 1):
            yield from (trial.passes for trial in self._trials(contenders, round))
            contenders = [(genotype,) for genotype in self.previous.genotypes]

    def cached_images(self, genotype: Choices, sites: Sequence[Member]) -> int:
        """Count the images whose features these sites have cached after scoring this network."""
        if self._classes is not None:
            return 0
        return int(self._solver(genotype, self.rounds).passes(sites).images)

    @cached_property
    def _classes(self) -> tuple[int, ...] | None:
        """The class numbers that the search uses, or None for all.

        With very many classes it takes a random subset, preferring those with enough images.
        """
        train, val, _ = np.sum([site.counts for site in self.candidates.members], 0)
        counts = np.where(val > 0, train, 0)  # a class without validation images ranks nothing
        wanted = max(FEWEST_CLASSES, self.images[0] // IMAGES_PER_CLASS)
        if len(counts) <= wanted:
            return None
        order = stream(self.candidates.setup.settings.seed, "classes").permutation(len(counts))
        order = order[np.argsort(-counts[order].clip(max=IMAGES_PER_CLASS), kind="stable")]
        return tuple(sorted(order[:wanted].tolist()))

    def _solver(self, genotype: Choices, round: int) -> HeadSolver:
        """Make the solver of a network's head, on the images of that round (counted from 1)."""
        images = self.images[round - 1]
        return self.candidates.solver(
            genotype, self.previous, self.name, round, images, self._classes, WIDTH
        )

    def _trials(self, contenders: Contenders, round: int) -> Iterator[CandidateTrial]:
        """Yield a trial for each distinct network in a round: who scores it, and at what work."""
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
            yield CandidateTrial(genotype, solver, sites, solver.passes(sites, int(cached)))

    def _score(self, trial: CandidateTrial, channel: Channel) -> list[HeadScore]:
        """Solve a candidate's head, and return one validation score for each group of sites.

        Sites with the same budget form a group, since networks must be compared on the same sites.
        Where sites cannot pool their sums, each site is a group.
        """
        solver = trial.solver
        sites = trial.sites
        head = None
        if self.candidates.alone or not solver.can_pool(sites):
            groups = [[site] for site in sites]
        else:
            head = solver.common_head(channel, sites)
            if head is None:
                return []
            by_offers: dict[Sequence[Choices], list[Member]] = {}
            for site in sites:
                by_offers.setdefault(self.previous.offers[site.index], []).append(site)
            groups = list(by_offers.values())
        scores = [solver.score(channel, group, head) for group in groups]
        return [score for score in scores if score]

    def _contenders(self, history: Sequence[Row]) -> Contenders:
        """List the networks that compete for each client in the round after these.

        At first they are all that fit its budget. Later they are the survivors that it can afford,
        with those of cheaper budgets, to which more sites lend their images.
        """
        space, clients = self.candidates.space, self.candidates.setup.roster.clients
        if not history:
            return [
                tuple(genotype for offer in offers for genotype in space.with_early_exit(offer))
                for offers in self.previous.offers
            ]
        survivors = self._survivors(history)
        if self.candidates.alone:
            return survivors
        networks = dict.fromkeys(genotype for ranked in survivors for genotype in ranked)
        return [
            tuple(network for network in networks if self.previous.affords(site, network))
            for site in clients
        ]

    def _survivors(self, history: Sequence[Row]) -> Contenders:
        """List each client's networks that survive the last of these rounds, the best first."""
        errors: dict[Choices, Errors] = {}
        for candidate in history[-1][CANDIDATES]:
            genotype = self.candidates.space.genotype(candidate["point"])
            errors[genotype] = {tuple(score.sites): score.error for score in _scores_of(candidate)}

        @cache
        def best_of(contenders: tuple[Choices, ...], only_site: int | None) -> tuple[Choices, ...]:
            """Keep the best contenders, by all sites' scores or by those of `only_site`."""
            scored = {}
            for genotype in contenders:
                by_group = errors[genotype]
                if only_site is not None:
                    by_group = {
                        group: by_group[group] for group in by_group if group == (only_site,)
                    }
                if by_group:
                    scored[genotype] = by_group
            return _lowest_errors(scored) if scored else contenders[:1]

        return [
            best_of(contenders, client if self.candidates.alone else None)
            for client, contenders in enumerate(self._contenders(history[:-1]))
        ]


def _lowest_errors(errors: Mapping[Choices, Errors]) -> tuple[Choices, ...]:
    """Keep up to `KEPT` networks whose mean error is close to the lowest, the best first."""
    # Errors compare only over the sites that have scored every network, if there are any.
    common_groups = set.intersection(*map(set, errors.values()))
    means = {}
    for genotype, by_group in errors.items():
        groups = sorted(common_groups or by_group)
        site_counts = [len(group) for group in groups]
        means[genotype] = fmean([by_group[group] for group in groups], site_counts)
    ranked = sorted(means, key=means.__getitem__)[:KEPT]
    return tuple(genotype for genotype in ranked if means[genotype] <= CLOSE * means[ranked[0]])


def _scores_of(candidate: Row) -> list[HeadScore]:
    """Read the scores from a candidate's stored record, which may be in an older format."""
    return [HeadScore(**migrate.halving_score(score)) for score in candidate["scores"]]
