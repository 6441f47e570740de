"""The stage that solves the winners' common heads. Each site then fits its own, at home."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fednas.errors import FedNASError
from fednas.federation.channel import Channel, Request
from fednas.federation.roster import Member
from fednas.federation.stage import Passes, Stage
from fednas.federation.state import DECIDED, Row, Snapshot, State
from fednas.heads.at_site import HEAD, POOLED_LOSSES, HeadSpec
from fednas.heads.first_heads import NO_HEAD, FirstHeads, NetworkSites, rare_class_warnings
from fednas.heads.personal import Validation
from fednas.heads.solver import CommonHead, HeadSolver, pooled_losses
from fednas.heads.tasks import SumLosses
from fednas.searches.backbones.candidates import Candidates, Findings
from fednas.searches.backbones.measure import measure_winners, with_winners_costs
from fednas.spaces.choices import Choices
from fednas.tensors import Tensors


@dataclass
class SolvedHeads:
    """Solves networks' common heads, and tells each site how to arrive at its own.

    What it solves is kept as tensors: a head for each network, and the pooled losses.
    """

    candidates: Candidates
    findings: Findings
    images: int  # for training, at all sites together

    def solver(self, genotype: Choices, stage: str, round: int) -> HeadSolver:
        return self.candidates.solver(genotype, self.findings, stage, round, self.images)

    def pooling_sites(self, genotype: Choices, solver: HeadSolver) -> list[Member]:
        """List the sites whose sums make that network's common head. None, if it gets none."""
        helpers = self.candidates.helpers(genotype, self.findings)
        return [] if self.candidates.alone or not solver.can_pool(helpers) else helpers

    def running_sites(self, genotype: Choices, solver: HeadSolver) -> list[Member]:
        """List the sites that compute that network's features, for any head."""
        sites = self.pooling_sites(genotype, solver)
        if self.candidates.personalized:
            sites += self.candidates.owners(genotype, self.findings)
        return list({site.index: site for site in sites}.values())

    def solve(self, channel: Channel, solvers: Mapping[Choices, HeadSolver]) -> Tensors:
        """Solve those networks' common heads, and pool the losses of their sites' own."""
        heads: dict[Choices, CommonHead] = {}
        for genotype, solver in solvers.items():
            if head := solver.common_head(channel, self.pooling_sites(genotype, solver)):
                heads[genotype] = head
        solved = {f"{HEAD}/{solvers[genotype].name}": heads[genotype].matrix for genotype in heads}

        def requests() -> Iterator[Request]:
            for genotype, head in heads.items():
                solver = solvers[genotype]
                payload = solver.payload(head)
                for site in self.candidates.members:
                    spec = self.spec(site, solver)
                    if self.findings.genotypes[site.index] == genotype and spec.sample.val:
                        yield Request(SumLosses(**solver.task_fields(site), head=spec), payload)

        losses = pooled_losses(channel, "losses", requests(), self.candidates.personalized)
        if losses is not None:
            solved[POOLED_LOSSES] = losses
        return Tensors.of_arrays(solved)

    def spec(self, site: Member, solver: HeadSolver) -> HeadSpec:
        """Describe how that site arrives at its head, from what that solver has solved."""
        return solver.spec(
            site,
            personal=self.candidates.personalized and site.train > 0,
            validation=self._validation,
            rotation=solver.rotation,
        )

    @cached_property
    def _validation(self) -> Validation:
        if self.candidates.alone:
            return Validation()
        any_solver = self.solver(self.findings.genotypes[0], "any", 0)  # all take the same samples
        return any_solver.validation(self.candidates.members)


def head_arrays(solved: Tensors, network_name: str) -> dict[str, np.ndarray]:
    """Take from solved tensors what the sites of one network need."""
    names = {HEAD: f"{HEAD}/{network_name}", POOLED_LOSSES: POOLED_LOSSES}
    return {sent: solved[kept].numpy() for sent, kept in names.items() if kept in solved}


@dataclass(kw_only=True)
class CommonHeads(Stage):
    """For FedNAS, whose heads are solved and never trained."""

    previous: Findings
    candidates: Candidates
    heads: SolvedHeads
    cached_images: Callable[[Choices, Sequence[Member]], int]  # from the search

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        costs = measure_winners(self.candidates, self.previous, channel, self.folder)
        solvers = self._solvers()
        solved = self.heads.solve(channel, solvers)
        if not solved and any(self.heads.pooling_sites(*pair) for pair in solvers.items()):
            raise FedNASError(NO_HEAD)
        for passes, solver in zip(self.loads(), solvers.values(), strict=True):
            channel.macs += int(passes.images) * solver.macs
        clients = len(self.candidates.setup.roster.clients) - len(channel.absent)
        return Snapshot(1, solved), {"clients": clients, DECIDED: costs}

    def hand_over(self, state: State) -> Findings:
        findings = with_winners_costs(self.previous, state.history[0][DECIDED])
        return replace(findings, first_heads=state.latest.shared)

    def warnings(self, state: State) -> Iterator[str]:
        networks = [
            NetworkSites(solver, self.heads.pooling_sites(genotype, solver))
            for genotype, solver in self._solvers().items()
        ]
        return rare_class_warnings(networks, self.candidates.setup.roster.classes)

    def loads(self) -> Iterator[Passes]:
        for genotype, solver in self._solvers().items():
            sites = self.heads.running_sites(genotype, solver)
            yield solver.passes(sites, self.cached_images(genotype, sites))._replace(exports=1)

    def _solvers(self) -> dict[Choices, HeadSolver]:
        networks = dict.fromkeys(self.previous.genotypes)
        return {genotype: self.heads.solver(genotype, self.folder, 1) for genotype in networks}


@dataclass(kw_only=True)
class StartingHeads(FirstHeads):
    """For other baselines, which go on to train the head with the rest."""

    previous: Findings
    candidates: Candidates

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        costs = measure_winners(self.candidates, self.previous, channel, self.folder)
        snapshot, row = super().round(state, channel)
        return snapshot, row | {DECIDED: costs}

    def hand_over(self, state: State) -> Findings:
        findings = super().hand_over(state)
        assert isinstance(findings, Findings)
        return with_winners_costs(findings, state.history[0][DECIDED])
