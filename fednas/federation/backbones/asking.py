"""What these stages ask of sites about a backbone, and which sites they may ask."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fednas.federation.channel import Channel, Request
from fednas.federation.roster import Member, Roster
from fednas.federation.stage import StageResult
from fednas.site import ridge
from fednas.site.blueprint import Blueprint
from fednas.site.features import BATCH
from fednas.site.messages import Arrays, Judge, Measure, Solving, Summarise, packed
from fednas.site.solving import WORST
from fednas.spaces.backbones import Backbones, is_within
from fednas.spaces.budget import Cost
from fednas.spaces.choices import Choices

CARD_BYTES, ORIGIN_BYTES = 1500, 1200  # room in an exported file for its card, less the classes
LONGEST_MS = 1e9


@dataclass
class Sites:
    roster: Roster
    members: Sequence[Member]  # those that train
    space: Backbones
    blueprint: Callable[[Choices, StageResult], Blueprint]
    personalized: bool
    balanced: bool
    alone: bool  # whether each site keeps its sums to itself
    lend: bool  # whether each also runs the networks that it cannot afford

    def __post_init__(self) -> None:
        self._sizes = np.sum([each.sizes for each in self.members], 0)

    def helpers(self, genotype: Choices, given: StageResult) -> list[Member]:
        """Those whose images go into its head."""
        return [x for x in self.members if self.lend or affords(x, genotype, given)]

    def solving(self, client: Member, images: int, width: int | None = None) -> Solving:
        """Its part of about that many training images in all, and of half as many to validate."""
        train = _sample(client.sizes[0], images / self._sizes[0])
        val = _sample(client.sizes[1], images / 2 / max(1, self._sizes[1]))
        return Solving(images=(train, val), balanced=self.balanced, width=width)


@dataclass
class Asking:
    """About one network, in one round. Each method gives the good answers, by client."""

    sites: Sites
    genotype: Choices
    given: StageResult
    stage: str
    round: int
    images: int = 0
    projection: int | None = None

    def __post_init__(self) -> None:
        self.blueprint = self.sites.blueprint(self.genotype, self.given)
        self.weights: Arrays = {}  # those that training has changed
        self.cost, self.features = self.sites.space.facts(self.genotype)
        self.width = min(self.features, self.projection or self.features)
        self.shape = self.width + 1, len(self.sites.roster.classes)

    @property
    def sums_bytes(self) -> int:
        return self.shape[0] * (self.shape[0] + 4 * self.shape[1])

    def solving(self, client: Member) -> Solving:
        width = self.width if self.width < self.features else None
        return self.sites.solving(client, self.images, width)

    def new_images(self, clients: Iterable[Member], before: int) -> int:
        """That those clients have not met in a sample of that size."""
        earlier = (self.sites.solving(x, before).images if before else () for x in clients)
        return sum(sum(self.solving(x).images) for x in clients) - sum(map(sum, earlier))

    def costs(self, channel: Channel, clients: Sequence[Member]) -> dict[int, Cost]:
        """Simulated sites share one machine, so the first measures for all."""
        roster = self.sites.roster
        origins = 1 if roster.simulated else len(roster.clients)
        card = CARD_BYTES + ORIGIN_BYTES * origins + len(json.dumps(roster.classes))

        def read(_: object, arrays: Arrays) -> Cost:
            size, latency = arrays["measured"].astype(np.float64).tolist()
            if not (0 < size < 2**40 and 0 < latency < LONGEST_MS):
                raise ValueError("its measurements are out of range")
            measured = {"megabytes": (size + card) / 1e6, "latency_ms": latency}
            return self.cost.model_copy(update=measured)

        asked = clients[:1] if roster.simulated else clients
        found = _answers(channel, asked, lambda x: Request(Measure(**self._fields(x)), read=read))
        if roster.simulated:
            return {client.index: cost for client in clients for cost in found.values()}
        return found

    def sums(self, channel: Channel, clients: Sequence[Member]) -> dict[int, Arrays]:
        """As they came, which takes an eighth of the memory of `ridge.Sums`."""
        payload = packed(self.weights)

        def request(client: Member) -> Request:
            task = Summarise(**self._fields(client), solving=self.solving(client))

            def read(_: object, arrays: Arrays) -> Arrays:
                ridge.require_halved(arrays, self.shape, task.solving.images[0], self.features)
                return arrays

            return Request(task, payload, read, self.sums_bytes)

        return _answers(channel, clients, request)

    def judged(
        self, channel: Channel, clients: Sequence[Member], heads: Mapping[int, Arrays]
    ) -> dict[int, np.ndarray]:
        """Sums over validation images, by variant and measure. Without heads, of a site's own."""

        def request(client: Member) -> Request:
            task = Judge(**self._fields(client), solving=self.solving(client))
            own = heads.get(client.index, {})
            shape = 2 * len(own["heads"]) if own else 2, 3

            def read(_: object, arrays: Arrays) -> np.ndarray:
                found, most = arrays["judged"], np.array([WORST, WORST, 1]) * task.solving.images[1]
                if found.shape != shape or not ((found >= 0) & (found <= most + 1e-6)).all():
                    raise ValueError("its errors are not those of its images")
                return found.astype(np.float64)

            return Request(task, packed({**self.weights, **own}), read)

        return _answers(channel, [each for each in clients if each.sizes[1]], request)

    def _fields(self, client: Member) -> dict[str, Any]:
        where = {"site": client.index, "stage": self.stage, "round": self.round}
        return where | {"blueprint": self.blueprint}


def affords(client: Member, genotype: Choices, given: StageResult) -> bool:
    return any(is_within(genotype, each) for each in given.offers[client.index])


def total(sent: Iterable[Arrays]) -> ridge.Sums | None:
    parts = map(ridge.Sums.of_halved, sent)
    first = next(parts, None)
    return first and sum(parts, first)


def _sample(images: int, share: float) -> int:
    """Two samples never differ by a few images, whose features their sums would give away."""
    size = BATCH
    while size < share * images / math.sqrt(2):
        size *= 2
    return size if 2 * size <= images else images


def _answers(
    channel: Channel, clients: Sequence[Member], request: Callable[[Member], Request]
) -> dict[int, Any]:
    answers = zip(clients, channel.ask(map(request, clients)), strict=True)
    return {client.index: answer for client, answer in answers if answer is not None}
