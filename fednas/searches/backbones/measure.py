"""The stage that finds each architecture's largest network within each budget, and fetches them."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from fednas.errors import FedNASError, choose_from
from fednas.evaluation import unfamiliar
from fednas.federation.channel import Channel, Request
from fednas.federation.roster import Member
from fednas.federation.stage import Stage
from fednas.federation.state import DECIDED, Row, Snapshot, State
from fednas.models import pretrained
from fednas.searches.backbones.candidates import Candidates, Findings
from fednas.seeding import seeded_torch, stream
from fednas.site.blueprint import Weights
from fednas.site.messages import Answer, Arrays, Result, Work, checked_array
from fednas.site.worker import Worker
from fednas.spaces.backbones import EARLY, LAST, is_within
from fednas.spaces.budget import Cost
from fednas.spaces.choices import Choices

CARD_BYTES, ORIGIN_BYTES = 2200, 1200  # room in an exported file for its card, less the classes
LONGEST_MS = 1e9
SURELY = 0.9  # the share of an estimate that a measurement reaches

Costs = dict[tuple[int, Choices], Cost]  # by client and network
Measuring = Callable[[Choices, Sequence[Member]], dict[int, Cost]]


class Measure(Work):
    """Asks for the bytes and milliseconds of the network as an ONNX file. No image is used."""

    kind: Literal["measure"] = "measure"

    def perform(self, worker: Worker, arrays: Arrays) -> Result:
        from fednas.models.onnx_file import to_onnx  # takes seconds to import
        from fednas.models.onnx_runtime import latency_ms

        network, spec = (
            self.blueprint.build(own_file=worker.holdings.weights).network,
            self.blueprint.spec,
        )
        if not self.blueprint.weights:  # before any download, random weights stand in
            with seeded_torch(stream(0)):
                for tensor in network.state_dict().values():
                    if tensor.ndim == 1:  # or the exporter would store equal biases only once
                        tensor.uniform_(0.5, 1)
        content = to_onnx(network, spec.in_channels, spec.image_size).SerializeToString()
        del network
        return Answer(), {"measured": np.array([len(content), latency_ms(content)], np.float64)}


def measure(
    candidates: Candidates,
    findings: Findings,
    genotype: Choices,
    clients: Sequence[Member],
    channel: Channel,
    stage: str,
) -> dict[int, Cost]:
    """Have those clients measure a network. Gives the good answers, by client."""
    roster, blueprint = candidates.setup.roster, candidates.blueprint(genotype, findings)
    origins = 1 if roster.simulated else len(roster.clients)
    # A card may list each class twice: also as not tested.
    added_bytes = CARD_BYTES + ORIGIN_BYTES * origins + 2 * len(json.dumps(roster.classes))
    if _may_get_detector(candidates):
        added_bytes += unfamiliar.onnx_bytes(candidates.space.facts(genotype).features)

    def read(_: Answer, arrays: Arrays) -> Cost:
        size, latency = checked_array(arrays, "measured", (2,), np.float64).tolist()
        if not (0 < size < 2**40 and 0 < latency < LONGEST_MS):
            raise ValueError("its measurements are out of range")
        measured = {"megabytes": (size + added_bytes) / 1e6, "latency_ms": latency}
        return candidates.space.facts(genotype).cost.model_copy(update=measured)

    # Simulated sites share one machine, so the first measures for all.
    asked = clients[:1] if roster.simulated else clients
    tasks = (Measure(site=site.index, stage=stage, round=1, blueprint=blueprint) for site in asked)
    costs = list(channel.ask(Request(task, read=read) for task in tasks))
    if roster.simulated:
        costs *= len(clients)
    return {client.index: cost for client, cost in zip(clients, costs, strict=True) if cost}


def _may_get_detector(candidates: Candidates) -> bool:
    """Tell whether a model of this run may get a detector of unfamiliar images, in its file."""
    sizes = [client.train for client in candidates.setup.roster.clients]
    images = max(sizes) if candidates.personalized else sum(sizes)
    return images >= unfamiliar.MIN_IMAGES and not candidates.setup.settings.privacy.private


def measure_winners(
    candidates: Candidates, findings: Findings, channel: Channel, stage: str
) -> list[tuple[int, dict[str, Any]]]:
    """Measure each client's network, for its model's card. Gives what a checkpoint can hold."""
    measured = []
    for genotype in dict.fromkeys(findings.genotypes):
        owners = candidates.owners(genotype, findings)
        costs = measure(candidates, findings, genotype, owners, channel, stage)
        measured += [(client, cost.known()) for client, cost in costs.items()]
    return measured


def with_winners_costs(findings: Findings, measured: Sequence[Any]) -> Findings:
    """Add the result of `measure_winners`."""
    costs = dict(findings.costs)
    for client, fields in measured:
        # Other work on a machine only adds time, so the budget's own measurement holds.
        genotype, latencies = findings.genotypes[client], [fields["latency_ms"]]
        for offer in findings.offers[client]:
            if is_within(genotype, offer) and (client, offer) in findings.costs:
                latencies.append(findings.costs[client, offer].latency_ms)
        costs[client, genotype] = Cost(**fields | {"latency_ms": min(latencies)})
    return replace(findings, costs=costs)


@dataclass(kw_only=True)
class Budgets(Stage):
    """Its row keeps what was measured, so that a resumed run decides alike."""

    previous: Findings
    candidates: Candidates
    budgets: Sequence[Cost]  # by client
    control: Callable[[Sequence[Choices]], Choices] | None  # picks in the search's place

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        findings, own_file = self.measured(channel), self.previous.own_file
        names = self.architectures(findings)
        paths = dict(zip(names, pretrained.files_of(names, own_file), strict=True))
        files = {
            name: Weights.of(path, name, from_hub=not own_file) for name, path in paths.items()
        }
        decided = {
            "offers": [list(map(dict, offers)) for offers in findings.offers],
            "genotypes": list(map(dict, findings.genotypes)),
            "costs": [[at, dict(x), cost.known()] for (at, x), cost in findings.costs.items()],
            "files": {name: weights.sha256 for name, weights in files.items()},
            "revisions": {name: weights.revision for name, weights in files.items()},
        }
        if own_file:  # a file that does not fit is refused before anything is stored
            samples = {x["architecture"]: x for offers in findings.offers for x in offers}
            for name, path in paths.items():
                blueprint = self.candidates.blueprint(samples[name], replace(findings, files=files))
                blueprint.backbone(path, strict=True)
        row = {"clients": self.tasks_per_round - len(channel.absent), DECIDED: decided}
        return replace(state.latest, round=1), row

    def hand_over(self, state: State) -> Findings:
        decided, genotype = state.history[0][DECIDED], self.candidates.space.genotype
        revisions = decided.get("revisions", {})  # the third release stored none
        return replace(
            self.previous,
            genotypes=list(map(genotype, decided["genotypes"])),
            offers=[tuple(map(genotype, offers)) for offers in decided["offers"]],
            costs={(at, genotype(x)): Cost(**cost) for at, x, cost in decided["costs"]},
            files={
                name: Weights(sha256=sha256, architecture=name, revision=revisions.get(name))
                for name, sha256 in decided["files"].items()
            },
        )

    def findings(self, state: State) -> dict[str, Any]:
        return {"backbone_sha256": state.history[0][DECIDED]["files"]}

    def warnings(self, state: State) -> Iterator[str]:
        if silent := state.history[0].get("absent", []) + state.history[0]["left_out"]:
            yield f"{choose_from(silent)} left networks unmeasured, so the budget is in doubt."

    def architectures(self, findings: Findings) -> list[str]:
        """List the architectures that the run may use."""
        offered = [genotype for offers in findings.offers for genotype in offers]
        used = findings.genotypes if self.control else offered
        return list(dict.fromkeys(str(genotype["architecture"]) for genotype in used))

    def measured(self, channel: Channel) -> Findings:
        """Find the offers, with sites measuring wherever a budget is in ms or MB."""

        def silent() -> set[str]:
            return {*channel.absent, *channel.left_out}

        def measuring(genotype: Choices, clients: Sequence[Member]) -> dict[int, Cost]:
            heard = [client for client in clients if client.id not in silent()]
            return measure(self.candidates, self.previous, genotype, heard, channel, self.name)

        return self.offers(measuring, silent)

    def offers(
        self, measuring: Measuring | None = None, silent: Callable[[], set[str]] = set
    ) -> Findings:
        """Find the offers. Without `measuring`, they are all that counting cannot rule out."""
        space, clients, costs = self.candidates.space, self.candidates.setup.roster.clients, Costs()
        offers: list[list[Choices]] = [[] for _ in clients]
        for architecture in space.architectures:
            waiting = list(clients)
            for genotype in self._most_expensive_first(architecture):
                for client in self._affording(genotype, waiting, costs, measuring):
                    offers[client.index].append(genotype)
                waiting = [client for client in waiting if genotype not in offers[client.index]]
                if not waiting:
                    break
        if lacking := [client for client in clients if not offers[client.index]]:
            smallest = self._smallest([x for x in lacking if x.id not in silent()], measuring)
            for client in lacking:
                offers[client.index].append(smallest)
        pick = self.control or (lambda offered: max(offered, key=space.macs))
        tuples = list(map(tuple, offers))
        return replace(self.previous, genotypes=list(map(pick, tuples)), offers=tuples, costs=costs)

    def _most_expensive_first(self, architecture: str) -> Iterator[Choices]:
        """An early exit loses more than a smaller input does."""
        max_macs = max(budget.macs or math.inf for budget in self.budgets)
        for exit in (LAST, EARLY):
            yield from reversed(self.candidates.space.ladder(architecture, exit, max_macs))

    def _affording(
        self,
        genotype: Choices,
        clients: Sequence[Member],
        costs: Costs,
        measuring: Measuring | None,
    ) -> list[Member]:
        """In mode=global, all or none. What is sure to cost too much is not measured."""
        personalized = self.candidates.personalized

        def within(cost_of: Callable[[Member], Cost], among: Sequence[Member]) -> list[Member]:
            fitting = [x for x in among if not any(self.budgets[x.index].excess(cost_of(x)))]
            return fitting if personalized or len(fitting) == len(among) else []

        hopeful = within(lambda client: self._lower_bound(genotype, client, costs), clients)
        asked = [x for x in hopeful if measuring and _needs_export(self.budgets[x.index])]
        measured = measuring(genotype, asked) if measuring and asked else {}
        costs |= {(client, genotype): cost for client, cost in measured.items()}
        if personalized:
            unknown = {client.index for client in asked} - measured.keys()
            hopeful = [client for client in hopeful if client.index not in unknown]
        return within(lambda client: measured.get(client.index, Cost()), hopeful)

    def _lower_bound(self, genotype: Choices, client: Member, costs: Costs) -> Cost:
        """A smaller network is no quicker for each of its multiply-accumulates."""
        cost: Any = self.candidates.space.facts(genotype).cost
        bounds = {"megabytes": SURELY * 4e-6 * cost.parameters}
        for (index, other), measured in costs.items():
            if (index, other["architecture"]) == (client.index, genotype["architecture"]):
                bounds["latency_ms"] = (
                    SURELY * (measured.latency_ms or 0) * cost.macs / measured.macs
                )
        return cost.model_copy(update=bounds)

    def _smallest(self, lacking: Sequence[Member], measuring: Measuring | None) -> Choices:
        """For sites that have not answered. Any other that nothing fits ends the run."""
        space = self.candidates.space
        smallest = [space.endings(space.ladder(x, LAST, 0)[0])[-1] for x in space.architectures]
        misses = []
        for client in lacking:
            budget = self.budgets[client.index]
            costs = [space.facts(genotype).cost for genotype in smallest]
            if _needs_export(budget):
                if not measuring:
                    continue
                costs = [cost for x in smallest for cost in measuring(x, [client]).values()]
            if costs:
                cheapest = min(costs, key=budget.times_exceeded)
                misses.append((budget.times_exceeded(cheapest), client.id, budget, cheapest))
            if self.candidates.personalized and misses:
                break
        if misses:
            _, name, budget, cheapest = max(misses, key=lambda miss: miss[:2])
            raise FedNASError(
                f"No network meets the budget of client {name!r}: {budget}. The least that would "
                f"do is {budget.raised_to(cheapest)}. Give that in search.budgets, or add "
                "smaller space.architectures or space.sizes."
            )
        return min(smallest, key=space.macs)


def _needs_export(budget: Cost) -> bool:
    return bool(budget.megabytes or budget.latency_ms)
