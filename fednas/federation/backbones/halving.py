"""Every candidate on a few images, then the best on more (Jamieson and Talwalkar, 2016).

A candidate needs no training. Its score is the squared error of a closed-form head on validation
images, and its features are projected first, so that their sums are small.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np

from fednas.errors import FedNASError
from fednas.federation.backbones.asking import Asking, Sites, affords, total
from fednas.federation.channel import Channel
from fednas.federation.roster import Member
from fednas.federation.stage import Passes, Stage, StageResult
from fednas.federation.state import CANDIDATES, Row, Snapshot, State
from fednas.on_device import one_numpy_thread
from fednas.site import ridge
from fednas.site.solving import ERROR, HIT
from fednas.spaces.backbones import EARLY, is_within
from fednas.spaces.choices import Choices

WIDTH = 256
KEPT, CLOSE = 2, 1.1  # a budget keeps so many, unless their error is over so many times the best's


@dataclass(kw_only=True)
class Halving(Stage):
    sites: Sites
    images: Sequence[int]  # for training, by round

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        candidates, round = [], state.round + 1
        for asking, clients, new in self._askings(self._contending(state.history), round):
            with one_numpy_thread():
                judged = self._judged(asking, clients, channel)
            channel.macs += new * self.sites.space.macs(asking.genotype)
            scores = [
                [x.index, asking.solving(x).images[1], *judged[x.index][0, [ERROR, HIT]].tolist()]
                for x in clients
                if x.index in judged
            ]
            images = sum(asking.solving(each).images[0] for each in clients)
            candidates.append({"point": dict(asking.genotype), "images": images, "scores": scores})
        if not any(each["scores"] for each in candidates):
            raise FedNASError("No site scored any candidate. Check the sites and their weights.")
        clients_heard = self.tasks_per_round - len(channel.absent)
        return replace(state.latest, round=round), {
            "clients": clients_heard,
            CANDIDATES: candidates,
        }

    def hand_over(self, state: State) -> StageResult:
        return replace(self.given, genotypes=[each[0] for each in self._survivors(state.history)])

    def findings(self, state: State) -> dict[str, Any]:
        candidates = []
        for row in state.history:
            for each in row[CANDIDATES]:
                genotype = self.sites.space.genotype(each["point"])
                costs = [x for (_, its), x in self.given.costs.items() if its == genotype]
                cost = max(costs, key=lambda x: x.latency_ms or 0, default=None)
                found = {
                    "generation": row["round"],
                    "network": str(genotype),
                    "images": each["images"],
                }
                found |= (cost or self.sites.space.facts(genotype).cost).known()
                for name, column in (("error", 2), ("val_accuracy", 3)):
                    means = [own[column] / own[1] for own in each["scores"]]
                    found[name] = fmean(means) if means else None
                candidates.append(found)
        return {CANDIDATES: candidates}

    def loads(self) -> Iterator[Passes]:
        """The dearest stand in for those that go on."""
        contenders = self._contending(())
        for round in range(1, self.rounds + 1):
            for asking, clients, new in self._askings(contenders, round):
                yield Passes(asking.blueprint, new, len(clients) * asking.sums_bytes)
            contenders = [(each,) for each in self.given.genotypes]

    def _askings(
        self, contenders: Sequence[Sequence[Choices]], round: int
    ) -> Iterator[tuple[Asking, list[Member], int]]:
        """With the clients to ask, and their images whose features are still to be computed."""
        every, sites = list(dict.fromkeys(x for own in contenders for x in own)), self.sites
        every.sort(key=lambda each: each["exit"] == EARLY)  # which comes with the last's pass
        for at, genotype in enumerate(every):
            asking = Asking(
                sites, genotype, self.given, self.name, round, self.images[round - 1], WIDTH
            )
            clients = sites.helpers(genotype, self.given)
            clients = [x for x in clients if not sites.alone or genotype in contenders[x.index]]
            known = any(
                is_within(genotype, x) and x["size"] == genotype["size"] for x in every[:at]
            )
            before = self.images[round - 2] if round > 1 else 0
            yield asking, clients, 0 if known else asking.new_images(clients, before)

    def _judged(
        self, asking: Asking, clients: Sequence[Member], channel: Channel
    ) -> dict[int, np.ndarray]:
        if self.sites.alone:
            return asking.judged(channel, clients, {})
        if not (sums := total(asking.sums(channel, clients).values())):
            return {}
        head = ridge.solve(sums).logits[None]
        arrays = {"heads": head, "shifts": np.zeros_like(head[:, 0])}
        return asking.judged(channel, clients, {each.index: arrays for each in clients})

    def _contending(self, history: Sequence[Row]) -> list[tuple[Choices, ...]]:
        """By client. Later, a cheaper budget's best compete too: more sites lend them images."""
        space, clients = self.sites.space, self.sites.roster.clients
        if not history:
            offers = self.given.offers
            return [tuple(x for each in own for x in space.endings(each)) for own in offers]
        survivors = self._survivors(history)
        if self.sites.alone:
            return survivors
        every = dict.fromkeys(x for own in survivors for x in own)
        return [tuple(x for x in every if affords(each, x, self.given)) for each in clients]

    def _survivors(self, history: Sequence[Row]) -> list[tuple[Choices, ...]]:
        """By client, the best first. Errors compare only over sites that have scored them all."""
        errors = {
            self.sites.space.genotype(each["point"]): {at: x / n for at, n, x, _ in each["scores"]}
            for each in history[-1][CANDIDATES]
        }

        @cache
        def best_of(contenders: tuple[Choices, ...], only: int | None) -> tuple[Choices, ...]:
            scored = {x: errors[x] for x in contenders if errors[x] and only in (None, *errors[x])}
            if not scored:
                return contenders[:1]
            judges = [only] if only is not None else set.intersection(*map(set, scored.values()))
            means = {x: fmean(own[at] for at in sorted(judges or own)) for x, own in scored.items()}
            ranked = sorted(means, key=means.__getitem__)[:KEPT]
            return tuple(each for each in ranked if means[each] <= CLOSE * means[ranked[0]])

        contenders = enumerate(self._contending(history[:-1]))
        return [best_of(own, at if self.sites.alone else None) for at, own in contenders]
