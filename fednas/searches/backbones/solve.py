"""The stages that solve the heads of the networks that won the backbone search.

A head is a last linear layer. A network's common head is solved by ridge regression from the pooled
feature sums of several sites. Each site then fits its own head, which it never sends.

A genotype (`Choices`) names one network. A `State` holds a stage's progress, and a `Channel` sends
tasks to the sites.
"""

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
    """Solves networks' common heads, and tells each site how to fit its own.

    Its result is a set of tensors: a head for each network, and the sites' pooled validation
    losses, by which they choose their heads and calibrate them.
    """

    candidates: Candidates
    findings: Findings
    images: int  # for training, at all sites together

    def solver(self, genotype: Choices, stage: str, round: int) -> HeadSolver:
        """Make the solver of a network's head, for one round of the named stage."""
        return self.candidates.solver(genotype, self.findings, stage, round, self.images)

    def pooling_sites(self, genotype: Choices, solver: HeadSolver) -> list[Member]:
        """List the sites whose sums make a network's common head, or no site if it gets none."""
        helpers = self.candidates.helpers(genotype, self.findings)
        return [] if self.candidates.alone or not solver.can_pool(helpers) else helpers

    def running_sites(self, genotype: Choices, solver: HeadSolver) -> list[Member]:
        """List the sites that compute a network's features, for its common head or their own."""
        sites = self.pooling_sites(genotype, solver)
        if self.candidates.personalized:
            sites += self.candidates.owners(genotype, self.findings)
        return list({site.index: site for site in sites}.values())

    def solve(self, channel: Channel, solvers: Mapping[Choices, HeadSolver]) -> Tensors:
        """Solve a common head with each network's solver, and pool the sites' validation losses.

        Returns:
            The heads, named "head/NETWORK", and the table of pooled losses.
        """
        heads: dict[Choices, CommonHead] = {}
        for genotype, solver in solvers.items():
            if head := solver.common_head(channel, self.pooling_sites(genotype, solver)):
                heads[genotype] = head
        solved = {f"{HEAD}/{solvers[genotype].name}": heads[genotype].matrix for genotype in heads}

        def requests() -> Iterator[Request]:
            """Ask each site with validation images for the losses of its network's heads."""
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
        """Describe how a site gets its head from the common head that this solver solves."""
        return solver.spec(
            site,
            personal=self.candidates.personalized and site.train > 0,
            validation=self._validation,
            rotation=solver.rotation,
        )

    @cached_property
    def _validation(self) -> Validation:
        """The size of all sites' validation samples together, whose losses are pooled."""
        if self.candidates.alone:
            return Validation()
        any_solver = self.solver(self.findings.genotypes[0], "any", 0)  # all take the same samples
        return any_solver.validation(self.candidates.members)


def head_arrays(solved: Tensors, network_name: str) -> dict[str, np.ndarray]:
    """Pick the arrays that one network's sites need: its common head, and the pooled losses.

    Args:
        solved: The result of `SolvedHeads.solve`.
        network_name: The hash of the network's genotype.
    """
    names = {HEAD: f"{HEAD}/{network_name}", POOLED_LOSSES: POOLED_LOSSES}
    return {sent: solved[stored].numpy() for sent, stored in names.items() if stored in solved}


@dataclass(kw_only=True)
class CommonHeads(Stage):
    """The stage that solves the winners' heads for FedNAS, which never trains a head by SGD."""

    previous: Findings
    candidates: Candidates
    heads: SolvedHeads
    cached_images: Callable[[Choices, Sequence[Member]], int]  # from the search

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        """Measure the winners' costs and solve their heads. Return the heads and metrics."""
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
        """Pass the solved heads and the measured costs to the next stage."""
        findings = with_winners_costs(self.previous, state.history[0][DECIDED])
        return replace(findings, first_heads=state.latest.shared)

    def warnings(self, state: State) -> Iterator[str]:
        """Name the classes that had too few images to enter a common head."""
        networks = [
            NetworkSites(solver, self.heads.pooling_sites(genotype, solver))
            for genotype, solver in self._solvers().items()
        ]
        return rare_class_warnings(networks, self.candidates.setup.roster.classes)

    def loads(self) -> Iterator[Passes]:
        """List the work for each winner, for the forecast of the time."""
        for genotype, solver in self._solvers().items():
            sites = self.heads.running_sites(genotype, solver)
            yield solver.passes(sites, self.cached_images(genotype, sites))._replace(exports=1)

    def _solvers(self) -> dict[Choices, HeadSolver]:
        """Make a head solver for each distinct winner."""
        networks = dict.fromkeys(self.previous.genotypes)
        return {genotype: self.heads.solver(genotype, self.folder, 1) for genotype in networks}


@dataclass(kw_only=True)
class StartingHeads(FirstHeads):
    """The stage that solves starting heads for other baselines, which go on to train them."""

    previous: Findings
    candidates: Candidates

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        """Measure the winners' costs and solve their heads. Return the heads and metrics."""
        costs = measure_winners(self.candidates, self.previous, channel, self.folder)
        snapshot, row = super().round(state, channel)
        return snapshot, row | {DECIDED: costs}

    def hand_over(self, state: State) -> Findings:
        """Pass the starting heads and the measured costs to the next stage."""
        findings = super().hand_over(state)
        assert isinstance(findings, Findings)
        return with_winners_costs(findings, state.history[0][DECIDED])
