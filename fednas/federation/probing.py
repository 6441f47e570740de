"""Asking clients what a network's features are like. Sums come back, and never an image's own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fednas.federation.channel import Channel, Request
from fednas.federation.roster import Member
from fednas.federation.stage import Load, StageResult
from fednas.learners.norms import statistics
from fednas.learners.supervised import Learner
from fednas.models.heads import last_linear
from fednas.site import messages
from fednas.site.blueprint import Blueprint
from fednas.site.messages import NORMS, NOTHING, Arrays, Probe, Train, Update
from fednas.site.ridge import Sums
from fednas.tensors import Tensors

LARGEST = np.finfo(np.float32).max


class Pooled(NamedTuple):
    train: Sums
    val: Sums | None
    norms: dict[str, np.ndarray]  # BN's statistics, where they were measured and may travel
    clients: int = 1

    def joined(self, other: "Pooled") -> "Pooled":
        train, val = self.train + other.train, self.val and other.val and self.val + other.val
        share = other.train.count / train.count
        norms = {name: x + share * (other.norms[name] - x) for name, x in self.norms.items()}
        return Pooled(train, val, norms, self.clients + other.clients)


@dataclass
class Probing:
    """Of one network."""

    stage: str
    blueprint: Blueprint
    given: StageResult
    clients: Sequence[Member]
    measures_norms: bool = True
    sample: int | None = None  # for a candidate, which also gives sums over validation images
    trial_epochs: int = 0  # of training first

    def pooled(self, channel: Channel, round: int) -> Pooled | None:
        """None if no client had a good answer."""
        payload, total = self._first_payload(), None
        for epoch in range(1, self.trial_epochs + 1):
            # It goes from client to client. Averaging so few steps would waste most of them.
            for client in self.clients:
                (trained,) = channel.ask([self._training(client, epoch, payload)])
                payload = trained or payload
        for own in channel.ask(self._probe(client, round, payload) for client in self.clients):
            total = total.joined(own) if total and own else total or own
        return total

    def loads(self, times: float) -> Iterator[Load]:
        first, payload = self.clients[0], self._first_payload()
        yield Load(self._probe(first, 1, payload), self.clients, times)
        yield Load(self._training(first, 1, payload), self.clients, times * self.trial_epochs)

    @cached_property
    def _learner(self) -> Learner:
        return self.blueprint.build(own_file=self.given.own_file, start=self.given.weights)

    def _first_payload(self) -> bytes:
        """Without inherited weights, a site starts from those that it builds."""
        if not self.given.weights:
            return NOTHING
        return _packed(self._learner.sharing.initial.select(self._learner.travelling))

    def _training(self, client: Member, epoch: int, payload: bytes) -> Request:
        layout = self._learner.travelling

        def read(update: Update, arrays: Arrays) -> bytes:
            trained = messages.as_tensors(arrays, layout)
            if trained is None or not trained.is_finite():
                raise ValueError("its update is not finite")
            return _packed(trained)

        task = Train(**self._fields(client, epoch))
        return Request(task, payload, read, 2 * layout.nbytes)

    def _probe(self, client: Member, round: int, payload: bytes) -> Request:
        network, val = self._learner.network, self.sample is not None
        weight = last_linear(network)[1].weight
        shape = weight[0].numel() + 1, len(weight)
        images = [min(size, self.sample or size) for size in client.sizes]
        live = statistics(network) if self.measures_norms and not val else {}

        def read(_: object, arrays: Arrays) -> Pooled:
            norms = {x: arrays[NORMS + x] for x in live if x in self._learner.travelling.order}
            if not all(_is_statistic(x, norms[x], live[x].shape) for x in norms):
                raise ValueError("its BN statistics are not finite, or have the wrong size")
            on_val = Sums.read(arrays, "val", shape, images[1]) if val else None
            return Pooled(Sums.read(arrays, "train", shape, images[0]), on_val, norms)

        task = Probe(**self._fields(client, round), measures_norms=self.measures_norms, val=val)
        most = 16 * shape[0] * sum(shape) + sum(256 + 8 * each.numel() for each in live.values())
        return Request(task, payload, read, most)

    def _fields(self, client: Member, round: int) -> dict[str, Any]:
        where = {"site": client.index, "stage": self.stage, "round": round}
        return where | {"blueprint": self.blueprint, "sample": self.sample}


def _packed(weights: Tensors) -> bytes:
    return messages.packed(messages.as_arrays(weights, weights.layout))


def _is_statistic(name: str, found: np.ndarray, shape: Sequence[int]) -> bool:
    least = 0 if name.endswith("running_var") else -LARGEST
    within = (found >= least) & (found <= LARGEST)
    return found.shape == shape and found.dtype == np.float64 and bool(within.all())
