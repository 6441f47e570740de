"""The stage that finds each architecture's dearest network within each budget, and fetches them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fednas.errors import FedNASError, choose_from
from fednas.federation.backbones.asking import Asking, Sites
from fednas.federation.channel import Channel
from fednas.federation.roster import Member
from fednas.federation.stage import Load, Stage, StageResult
from fednas.federation.state import DECIDED, Row, Snapshot, State
from fednas.models import pretrained
from fednas.site.blueprint import Weights, file_sha256
from fednas.spaces.backbones import EARLY, LAST
from fednas.spaces.budget import Cost
from fednas.spaces.choices import Choices

Measured = dict[tuple[int, Choices], Cost]  # by client and network
Measure = Callable[[Choices, Sequence[Member]], dict[int, Cost]]
SURELY = 0.9  # the share of an estimate that a measurement reaches


@dataclass(kw_only=True)
class Fitting(Stage):
    """Its row keeps what was measured, so that a resumed run decides alike."""

    sites: Sites
    budgets: Sequence[Cost]  # by client
    control: Callable[[Sequence[Choices]], Choices] | None  # picks in the search's place

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        found, own = self.measured_on(channel), self.given.own_file
        names = self.needed(found)
        paths = dict(zip(names, pretrained.files_of(names, own), strict=True))
        decided = {
            "offers": [list(map(dict, each)) for each in found.offers],
            "genotypes": list(map(dict, found.genotypes)),
            "costs": [[at, dict(x), cost.known()] for (at, x), cost in found.costs.items()],
            "files": {name: file_sha256(path) for name, path in paths.items()},
        }
        row = {"clients": self.tasks_per_round - len(channel.absent), DECIDED: decided}
        if own:  # a file that does not fit is refused before anything is stored
            given = self.hand_over(replace(state, history=(row,)))
            for name, one in {x["architecture"]: x for each in given.offers for x in each}.items():
                if name in paths:
                    self.sites.blueprint(one, given).backbone(paths[name], strict=True)
        return replace(state.latest, round=1), row

    def hand_over(self, state: State) -> StageResult:
        decided, genotype = state.history[0][DECIDED], self.sites.space.genotype
        return replace(
            self.given,
            genotypes=list(map(genotype, decided["genotypes"])),
            offers=[tuple(map(genotype, each)) for each in decided["offers"]],
            costs={(at, genotype(x)): Cost(**cost) for at, x, cost in decided["costs"]},
            files={x: Weights(sha256=sha, architecture=x) for x, sha in decided["files"].items()},
        )

    def findings(self, state: State) -> dict[str, Any]:
        return {"backbone_sha256": state.history[0][DECIDED]["files"]}

    def warnings(self, state: State) -> Iterator[str]:
        if silent := state.history[0].get("absent", []) + state.history[0]["left_out"]:
            yield f"{choose_from(silent)} left networks unmeasured, so the budget is in doubt."

    def loads(self) -> Iterator[Load]:
        return iter(())

    def needed(self, found: StageResult) -> list[str]:
        """The architectures that the run may use."""
        used = found.genotypes if self.control else [x for each in found.offers for x in each]
        return list(dict.fromkeys(each["architecture"] for each in used))

    def measured_on(self, channel: Channel) -> StageResult:
        def measure(genotype: Choices, clients: Sequence[Member]) -> dict[int, Cost]:
            heard = [x for x in clients if x.id not in (*channel.absent, *channel.left_out)]
            return Asking(self.sites, genotype, self.given, self.name, 1).costs(channel, heard)

        return self.fitted(measure, lambda: {*channel.absent, *channel.left_out})

    def fitted(
        self, measure: Measure | None = None, silent: Callable[[], set[str]] = set
    ) -> StageResult:
        """Without `measure`, all that counting alone cannot rule out."""
        clients, costs = self.sites.roster.clients, Measured()
        offers: list[list[Choices]] = [[] for _ in clients]
        for architecture in self.sites.space.architectures:
            waiting = list(clients)
            for genotype in self._dearest_first(architecture):
                fitting = self._affording(genotype, waiting, costs, measure)
                for client in fitting:
                    offers[client.index].append(genotype)
                if not (waiting := [x for x in waiting if genotype not in offers[x.index]]):
                    break
        if lacking := [client for client in clients if not offers[client.index]]:
            least = self._smallest([x for x in lacking if x.id not in silent()], measure)
            offers = [each or [least] for each in offers]
        pick = self.control or (lambda own: max(own, key=self.sites.space.macs))
        tuples = list(map(tuple, offers))
        return replace(self.given, genotypes=list(map(pick, tuples)), offers=tuples, costs=costs)

    def _dearest_first(self, architecture: str) -> Iterator[Choices]:
        """An early exit loses more than a smaller input does."""
        space, most = self.sites.space, max(each.macs or math.inf for each in self.budgets)
        for exit in (LAST, EARLY):
            yield from reversed(space.ladder(architecture, exit, most))

    def _affording(
        self, genotype: Choices, clients: Sequence[Member], costs: Measured, measure: Measure | None
    ) -> list[Member]:
        """In mode=global, all or none. What is sure to be too dear is not measured."""

        def within(cost_of: Callable[[Member], Cost], among: Sequence[Member]) -> list[Member]:
            found = [x for x in among if not any(self.budgets[x.index].excess(cost_of(x)))]
            return found if self.sites.personalized or len(found) == len(among) else []

        hopeful = within(lambda client: self._at_least(genotype, client, costs), clients)
        asked = {x.index: x for x in hopeful if measure and _needs_export(self.budgets[x.index])}
        found = measure(genotype, list(asked.values())) if measure and asked else {}
        costs |= {(index, genotype): cost for index, cost in found.items()}
        unknown = asked.keys() - found.keys() if self.sites.personalized else ()
        return within(
            lambda x: found.get(x.index, Cost()), [x for x in hopeful if x.index not in unknown]
        )

    def _at_least(self, genotype: Choices, client: Member, costs: Measured) -> Cost:
        """A smaller network is no quicker for each of its multiply-accumulates."""
        cost: Any = self.sites.space.facts(genotype).cost
        bounds = {"megabytes": SURELY * 4e-6 * cost.parameters}
        for (index, other), its in costs.items():
            if (index, other["architecture"]) == (client.index, genotype["architecture"]):
                bounds["latency_ms"] = SURELY * (its.latency_ms or 0) * cost.macs / its.macs
        return cost.model_copy(update=bounds)

    def _smallest(self, lacking: Sequence[Member], measure: Measure | None) -> Choices:
        """For sites that have not answered. Any other that nothing fits ends the run."""
        space = self.sites.space
        smallest = [space.endings(space.ladder(x, LAST, 0)[0])[-1] for x in space.architectures]
        misses = []
        for client in lacking:
            budget = self.budgets[client.index]
            costs = [space.facts(each).cost for each in smallest]
            if _needs_export(budget):
                if not measure:
                    continue
                costs = [cost for each in smallest for cost in measure(each, [client]).values()]
            if costs:
                least = min(costs, key=budget.times_exceeded)
                misses.append((budget.times_exceeded(least), client.id, budget, least))
            if self.sites.personalized and misses:
                break
        for _, name, budget, least in sorted(misses, key=lambda miss: miss[:2])[-1:]:
            raise FedNASError(
                f"No network meets the budget of client {name!r}: {budget}. The least that would "
                f"do is {budget.raised_to(least)}. Give that in search.budgets, or add "
                "smaller space.architectures or space.sizes."
            )
        return min(smallest, key=space.macs)


def _needs_export(budget: Cost) -> bool:
    return bool(budget.megabytes or budget.latency_ms)
