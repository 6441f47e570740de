"""The stage that finds each architecture's largest network within each budget, and fetches them.

A client is one site, such as a hospital, and its budget is a `Cost`: limits on a network's
multiply-accumulates, parameters, megabytes or milliseconds. A genotype (`Choices`) names a network:
its pretrained architecture, input size and exit. A client's "offers" are each architecture's most
expensive network within its budget. `Candidates` describes the search, `Findings` holds what it
has decided so far, and a `Channel` sends tasks to the sites.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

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

# Room in an exported file for the model's card, less its classes, and for each site's checksums.
CARD_BYTES = 2200
ORIGIN_BYTES = 1200
LONGEST_MS = 1e9
ESTIMATE_MARGIN = 0.9  # the share of an estimate that a measurement is sure to reach

Costs = dict[tuple[int, Choices], Cost]  # by client and network
# Has those clients measure a network, and returns the costs by client.
Measuring = Callable[[Choices, Sequence[Member]], dict[int, Cost]]


class _Miss(NamedTuple):
    """A client whose budget even the cheapest network exceeds."""

    factor: float  # by which it does
    client: str
    budget: Cost
    cheapest: Cost


class Measure(Work):
    """Asks for the bytes and milliseconds of the network as an ONNX file. No image is used."""

    kind: Literal["measure"] = "measure"

    def perform(self, worker: Worker, arrays: Arrays) -> Result:
        """Export the task's network at this site, and return the file's bytes and latency in ms."""
        from fednas.models.onnx_file import to_onnx  # takes seconds to import
        from fednas.models.onnx_runtime import latency_ms

        network = self.blueprint.build(own_file=worker.holdings.weights).network
        spec = self.blueprint.spec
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
    """Have those clients measure the size and the latency of one network as an ONNX file.

    Args:
        stage: The name of the stage that asks.

    Returns:
        The network's cost by client's number, for the clients that gave a valid answer.
    """
    roster = candidates.setup.roster
    blueprint = candidates.blueprint(genotype, findings)
    added_bytes = _bytes_beside_network(candidates, genotype)

    def read(_: Answer, arrays: Arrays) -> Cost:
        """Turn the payload of a site's answer into the network's cost there."""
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


def _bytes_beside_network(candidates: Candidates, genotype: Choices) -> int:
    """Bound what an exported file holds beside a network: its card, and any detector.

    A model with enough training images gets a detector of unfamiliar images.
    """
    roster = candidates.setup.roster
    origins = 1 if roster.simulated else len(roster.clients)
    # A card may list each class twice: also as not tested.
    total = CARD_BYTES + ORIGIN_BYTES * origins + 2 * len(json.dumps(roster.classes))
    train_sizes = [client.train for client in roster.clients]
    images = max(train_sizes) if candidates.personalized else sum(train_sizes)
    if images >= unfamiliar.MIN_IMAGES:
        total += unfamiliar.max_onnx_bytes(candidates.space.facts(genotype).features)
    return total


def measure_winners(
    candidates: Candidates, findings: Findings, channel: Channel, stage: str
) -> list[tuple[int, dict[str, Any]]]:
    """Have each client measure the network that the search chose for it, for its model's card.

    Args:
        stage: The name of the stage that asks.

    Returns:
        Pairs of a client's number and its network's cost as JSON, which a checkpoint can hold.
    """
    measured = []
    for genotype in dict.fromkeys(findings.genotypes):
        owners = candidates.owners(genotype, findings)
        costs = measure(candidates, findings, genotype, owners, channel, stage)
        measured += [(client, cost.known()) for client, cost in costs.items()]
    return measured


def with_winners_costs(findings: Findings, measured: Sequence[Any]) -> Findings:
    """Return the findings with the chosen networks' costs, as `measure_winners` has `measured`."""
    costs = dict(findings.costs)
    for client, fields in measured:
        # Other work on a machine only adds time, so the budget's own measurement holds.
        genotype = findings.genotypes[client]
        latencies = [fields["latency_ms"]]
        for offer in findings.offers[client]:
            if is_within(genotype, offer) and (client, offer) in findings.costs:
                latencies.append(findings.costs[client, offer].latency_ms)
        costs[client, genotype] = Cost(**fields | {"latency_ms": min(latencies)})
    return replace(findings, costs=costs)


@dataclass(kw_only=True)
class Budgets(Stage):
    """The stage, of one round, that finds each client's offers and fetches their weights.

    Its row of the history keeps what was measured, so that a resumed run decides alike.
    """

    previous: Findings
    candidates: Candidates
    budgets: Sequence[Cost]  # by client
    control: Callable[[Sequence[Choices]], Choices] | None  # picks in the search's place

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        """Find the offers and fetch their weights. The returned row records all that."""
        findings = self.find_measured_offers(channel)
        own_file = self.previous.own_file
        names = self.architectures(findings)
        paths = dict(zip(names, pretrained.weight_files(names, own_file), strict=True))
        files = {
            name: Weights.of(path, name, from_hub=not own_file) for name, path in paths.items()
        }
        decided = {
            "offers": [list(map(dict, offers)) for offers in findings.offers],
            "genotypes": list(map(dict, findings.genotypes)),
            "costs": [
                [client, dict(genotype), cost.known()]
                for (client, genotype), cost in findings.costs.items()
            ],
            "files": {name: weights.sha256 for name, weights in files.items()},
            "revisions": {name: weights.revision for name, weights in files.items()},
        }
        if own_file:  # a file that does not fit is refused before anything is stored
            samples = {
                offer["architecture"]: offer for offers in findings.offers for offer in offers
            }
            for name, path in paths.items():
                blueprint = self.candidates.blueprint(samples[name], replace(findings, files=files))
                blueprint.backbone(path, strict=True)
        row = {"clients": self.tasks_per_round - len(channel.absent), DECIDED: decided}
        return replace(state.latest, round=1), row

    def hand_over(self, state: State) -> Findings:
        """Rebuild the findings, for the next stage, from the row that this stage has stored."""
        decided = state.history[0][DECIDED]
        genotype = self.candidates.space.genotype
        revisions = decided.get("revisions", {})  # the third release stored none
        return replace(
            self.previous,
            genotypes=list(map(genotype, decided["genotypes"])),
            offers=[tuple(map(genotype, offers)) for offers in decided["offers"]],
            costs={
                (client, genotype(choices)): Cost(**cost)
                for client, choices, cost in decided["costs"]
            },
            files={
                name: Weights(sha256=sha256, architecture=name, revision=revisions.get(name))
                for name, sha256 in decided["files"].items()
            },
        )

    def findings(self, state: State) -> dict[str, Any]:
        """Return this stage's field of results.json: the weights' checksums, by architecture."""
        return {"backbone_sha256": state.history[0][DECIDED]["files"]}

    def warnings(self, state: State) -> Iterator[str]:
        """Yield a warning if some sites gave no valid measurement."""
        if silent := state.history[0].get("absent", []) + state.history[0]["left_out"]:
            yield f"{choose_from(silent)} left networks unmeasured, so the budget is in doubt."

    def architectures(self, findings: Findings) -> list[str]:
        """List the names of the architectures that the run may use, given the offers."""
        offered = [genotype for offers in findings.offers for genotype in offers]
        used = findings.genotypes if self.control else offered
        return list(dict.fromkeys(str(genotype["architecture"]) for genotype in used))

    def find_measured_offers(self, channel: Channel) -> Findings:
        """Find the offers, with sites measuring wherever a budget is in ms or MB."""

        def silent() -> set[str]:
            """Return the ids of the sites that have so far given no answer, or a bad one."""
            return {*channel.absent, *channel.left_out}

        def measuring(genotype: Choices, clients: Sequence[Member]) -> dict[int, Cost]:
            """Have the `clients` that still answer measure that network."""
            heard = [client for client in clients if client.id not in silent()]
            return measure(self.candidates, self.previous, genotype, heard, channel, self.name)

        return self.find_offers(measuring, silent)

    def find_offers(
        self, measuring: Measuring | None = None, silent: Callable[[], set[str]] = set
    ) -> Findings:
        """Find each client's offers, and a first choice among them.

        Args:
            measuring: Measures a network at sites. Without it, only counted costs rule one out.
            silent: Returns the ids of the sites that have not answered.
        """
        space = self.candidates.space
        clients = self.candidates.setup.roster.clients
        costs: Costs = {}
        offers: list[list[Choices]] = [[] for _ in clients]
        for architecture in space.architectures:
            waiting = list(clients)
            for genotype in self._most_expensive_first(architecture):
                for client in self._clients_affording(genotype, waiting, costs, measuring):
                    offers[client.index].append(genotype)
                waiting = [client for client in waiting if genotype not in offers[client.index]]
                if not waiting:
                    break
        if lacking := [client for client in clients if not offers[client.index]]:
            answering = [client for client in lacking if client.id not in silent()]
            smallest = self._smallest_network(answering, measuring)
            for client in lacking:
                offers[client.index].append(smallest)
        pick = self.control or (lambda offered: max(offered, key=space.macs))
        tuples = list(map(tuple, offers))
        return replace(self.previous, genotypes=list(map(pick, tuples)), offers=tuples, costs=costs)

    def _most_expensive_first(self, architecture: str) -> Iterator[Choices]:
        """Yield an architecture's networks by falling input size, then those with an early exit.

        An early exit loses more accuracy than a smaller input does.
        """
        max_macs = max(budget.macs or math.inf for budget in self.budgets)
        for exit in (LAST, EARLY):
            yield from reversed(
                self.candidates.space.networks_by_size(architecture, exit, max_macs)
            )

    def _clients_affording(
        self,
        genotype: Choices,
        clients: Sequence[Member],
        costs: Costs,
        measuring: Measuring | None,
    ) -> list[Member]:
        """List the `clients` whose budgets allow that network. In mode=global, all or none.

        A network that is sure to cost too much is not measured.

        Args:
            costs: The measurements so far, to which the new ones are added.
            measuring: Measures a network at sites, or None to go by counted costs alone.
        """
        personalized = self.candidates.personalized

        def within(cost_of: Callable[[Member], Cost], among: Sequence[Member]) -> list[Member]:
            """Keep the clients of `among` for whom `cost_of` gives a cost within their budget."""
            fitting = [
                client
                for client in among
                if not any(self.budgets[client.index].excess(cost_of(client)))
            ]
            return fitting if personalized or len(fitting) == len(among) else []

        hopeful = within(lambda client: self._lower_bound(genotype, client, costs), clients)
        asked = [site for site in hopeful if measuring and _needs_export(self.budgets[site.index])]
        measured = measuring(genotype, asked) if measuring and asked else {}
        costs |= {(client, genotype): cost for client, cost in measured.items()}
        if personalized:
            unknown = {client.index for client in asked} - measured.keys()
            hopeful = [client for client in hopeful if client.index not in unknown]
        return within(lambda client: measured.get(client.index, Cost()), hopeful)

    def _lower_bound(self, genotype: Choices, client: Member, costs: Costs) -> Cost:
        """Bound a network's cost at a client from below, without measuring it.

        Its size follows from its parameters. Its latency follows from the measured `costs` of a
        larger network of that architecture, as a smaller one is no quicker per multiply-accumulate.
        """
        cost: Any = self.candidates.space.facts(genotype).cost
        bounds = {"megabytes": ESTIMATE_MARGIN * 4e-6 * cost.parameters}
        for (index, other), measured in costs.items():
            if (index, other["architecture"]) == (client.index, genotype["architecture"]):
                sure_ms = ESTIMATE_MARGIN * (measured.latency_ms or 0)
                bounds["latency_ms"] = sure_ms * cost.macs / measured.macs
        return cost.model_copy(update=bounds)

    def _smallest_network(self, lacking: Sequence[Member], measuring: Measuring | None) -> Choices:
        """Return the cheapest network of all, for the sites that have not answered.

        Args:
            lacking: The sites that did answer, and whose budgets no network meets. Any such site
                ends the run, with an error that names the smallest budget that would do.
            measuring: Measures a network at sites, or None to go by counted costs alone.
        """
        space = self.candidates.space
        smallest = [
            space.with_early_exit(space.networks_by_size(architecture, LAST, 0)[0])[-1]
            for architecture in space.architectures
        ]
        misses = []
        for client in lacking:
            budget = self.budgets[client.index]
            costs = [space.facts(genotype).cost for genotype in smallest]
            if _needs_export(budget):
                if not measuring:
                    continue
                measured = (measuring(genotype, [client]) for genotype in smallest)
                costs = [cost for by_client in measured for cost in by_client.values()]
            if costs:
                cheapest = min(costs, key=budget.times_exceeded)
                misses.append(_Miss(budget.times_exceeded(cheapest), client.id, budget, cheapest))
            if self.candidates.personalized and misses:
                break
        if misses:
            _, name, budget, cheapest = max(misses, key=lambda miss: (miss.factor, miss.client))
            raise FedNASError(
                f"No network meets the budget of client {name!r}: {budget}. The least that would "
                f"do is {budget.raised_to(cheapest)}. Give that in search.budgets, or add "
                "smaller space.architectures or space.sizes."
            )
        return min(smallest, key=space.macs)


def _needs_export(budget: Cost) -> bool:
    """Tell whether a budget limits megabytes or milliseconds, which only an export can measure."""
    return bool(budget.megabytes or budget.latency_ms)
