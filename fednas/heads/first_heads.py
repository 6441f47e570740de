"""The stage that solves the linear heads from which training starts (`closed_form_head=true`).

A genotype describes a network's architecture. A `State` holds a stage's progress, and a `Channel`
sends tasks to the sites.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from fednas.errors import FedNASError, some_of
from fednas.federation.channel import Channel, Request
from fednas.federation.roster import Member
from fednas.federation.stage import Passes, Stage, StageResult
from fednas.federation.state import Row, Snapshot, State
from fednas.heads import personal, tasks
from fednas.heads.solver import CommonHead, HeadSolver, pooled_losses
from fednas.models.heads import head_tensors
from fednas.site.messages import SiteStart
from fednas.tensors import Tensors

WEIGHT, BIAS = "weight", "bias"
NO_HEAD = (
    "The sites gave no total to solve a head from. Check their logs and the pretrained weights. "
    "Under secure aggregation, two sites must answer, and a class needs --min-images of their "
    "training images."
)


class NetworkSites(NamedTuple):
    """One network, and the sites whose images go into its head."""

    solver: HeadSolver
    sites: Sequence[Member]
    keeps_head: bool = False  # whether they are one site, which never sends that head


@dataclass(kw_only=True)
class FirstHeads(Stage):
    """A stage of one round, which solves a starting head for each distinct network."""

    by_genotype: Mapping[Any, NetworkSites]
    classes: Sequence[str]

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        """Solve each network's head, and return the heads with the round's metrics.

        A head and any measured batch norm statistics are stored under their network's number.
        """
        tensors: dict[str, np.ndarray] = {}
        kept_at_sites: dict[int, str] = {}
        for number, (solver, sites, keeps_head) in enumerate(self.by_genotype.values()):
            channel.macs += round(solver.passes(sites).images) * solver.macs
            if keeps_head:
                task = tasks.KeepHead(**solver.task_fields(sites[0]), head=solver.spec(sites[0]))
                (answer,) = channel.ask([Request(task, solver.payload(None))])
                if answer and answer.personal:
                    kept_at_sites[task.site] = answer.personal
            elif head := solver.readable_head(channel, sites):
                logits = _fitted_scale(channel, solver, sites, head) * head.matrix
                start = {**head.norms, WEIGHT: logits[1:].T, BIAS: logits[0]}
                tensors |= {f"{number}/{name}": start[name] for name in start}
        if not (tensors or kept_at_sites):
            raise FedNASError(NO_HEAD)
        heads = Tensors.of({name: torch.tensor(tensors[name]).float() for name in tensors})
        row = {"clients": self.tasks_per_round - len(channel.absent)}
        return Snapshot(1, heads, kept_at_sites), row

    def hand_over(self, state: State) -> StageResult:
        """Pass the heads to the next stage, under the names of their networks' own tensors."""
        solved = state.latest.shared
        heads = {}
        for number, genotype in enumerate(self.by_genotype):
            solver = self.by_genotype[genotype].solver
            names = [name for name in solved if name.startswith(f"{number}/")]
            start = {name.partition("/")[2]: solved[name] for name in names}
            if start:  # or none of its clients has answered, and it keeps the head that it has
                with torch.random.fork_rng([]):
                    network = solver.blueprint.new_network()
                heads[genotype] = head_tensors(network, start.pop(WEIGHT), start.pop(BIAS)) | start
        site_starts = {
            site: SiteStart(stage=self.folder, reference=reference)
            for site, reference in state.latest.personal.items()
        }
        return replace(self.previous, heads=heads, site_starts=site_starts)

    def warnings(self, state: State) -> Iterator[str]:
        """Name the classes that had too few images to enter a common head."""
        pooling = [network for network in self.by_genotype.values() if not network.keeps_head]
        return rare_class_warnings(pooling, self.classes)

    def loads(self) -> Iterator[Passes]:
        """List the work for each network, for the forecast of the time."""
        return (solver.passes(sites) for solver, sites, _ in self.by_genotype.values())


def rare_class_warnings(networks: Sequence[NetworkSites], classes: Sequence[str]) -> Iterator[str]:
    """Yield a warning that names the classes which secure aggregation kept out of a common head.

    Args:
        networks: Each network's solver, with the sites whose images go into its head.
        classes: The names of all classes.
    """
    left_out: set[int] = set()
    for solver, sites, _ in networks:
        if solver.secure and solver.can_pool(sites):
            held = np.sum([site.counts[0] for site in sites], 0) > 0
            left_out.update(np.flatnonzero(held & (solver.pooled_counts(sites) == 0)).tolist())
    if left_out:
        names = some_of([repr(classes[label]) for label in sorted(left_out)])
        yield (
            f"A common head has not learnt {names}: its sites have too few such training images "
            "between them to hide one. Add images, or let the sites lower --min-images."
        )


def _fitted_scale(
    channel: Channel, solver: HeadSolver, sites: Sequence[Member], head: CommonHead
) -> float:
    """Find the factor that turns a head's outputs into calibrated logits, on validation images.

    Args:
        channel: Sends the tasks.
        solver: The solver of that head.
        sites: The sites whose validation losses are pooled.
        head: The common head.
    """
    validating_sites = [site for site in sites if solver.sample_of(site).val]
    validation = solver.validation(sites)
    payload = solver.payload(head)
    requests = (
        Request(
            tasks.SumLosses(
                **solver.task_fields(site), head=solver.spec(site, validation=validation)
            ),
            payload,
        )
        for site in validating_sites
    )
    losses = pooled_losses(channel, f"losses-{solver.name}", requests, own_heads=False)
    return personal.choose(None, losses, validation).scale
