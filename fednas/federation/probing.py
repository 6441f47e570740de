"""Asking clients what a network's features are like. Sums come back, and never an image's own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from fednas.federation.line import Line, Question
from fednas.federation.roster import Member
from fednas.federation.stage import Handover, Load
from fednas.learners.norms import statistics
from fednas.learners.supervised import Learner
from fednas.models.heads import last_linear
from fednas.site import messages
from fednas.site.blueprint import Blueprint
from fednas.site.messages import NORMS, Arrays, Probe, Train, Update
from fednas.site.ridge import Sums
from fednas.tensors import Tensors


class Pooled(NamedTuple):
    train: Sums
    val: Sums | None
    norms: dict[str, np.ndarray]  # BN's statistics, where they were measured and may travel


@dataclass
class Probing:
    """Of one network."""

    stage: str
    blueprint: Blueprint
    given: Handover
    clients: Sequence[Member]
    measures_norms: bool = True
    sample: int | None = None  # for a candidate, which also gives sums over validation images
    trial_epochs: int = 0  # of training first

    def pooled(self, line: Line, round: int) -> Pooled | None:
        """None if no client had a good answer."""
        weights = self._inherited if self.given.weights else None
        for epoch in range(1, self.trial_epochs + 1):
            # It goes from client to client. Averaging so few steps would waste most of them.
            for client in self.clients:
                (trained,) = line.ask([self._training(client, epoch, weights)])
                weights = weights if trained is None else trained
        payload = self._payload(weights)
        answers = line.ask(self._probe(client, round, payload) for client in self.clients)
        total, images = None, 0
        for client, own in zip(self.clients, answers, strict=True):
            if own is not None:
                images += client.train
                total = own if total is None else _added(total, own, client.train / images)
        return total

    def loads(self, times: float) -> Iterator[Load]:
        first, weights = self.clients[0], self._inherited if self.given.weights else None
        yield Load(self._probe(first, 1, self._payload(weights)), self.clients, times)
        yield Load(self._training(first, 1, weights), self.clients, times * self.trial_epochs)

    @cached_property
    def _learner(self) -> Learner:
        return self.blueprint.build(own_file=self.given.own_file, start=self.given.weights)

    @property
    def _inherited(self) -> Tensors:
        return self._learner.first_global().select(self._learner.travelling)

    def _payload(self, weights: Tensors | None) -> bytes:
        """Without any, a site starts from the weights that it builds."""
        return messages.packed(
            {} if weights is None else messages.as_arrays(weights, weights.layout)
        )

    def _training(self, client: Member, epoch: int, weights: Tensors | None) -> Question:
        layout = self._learner.travelling

        def read(update: Update, arrays: Arrays) -> Tensors:
            trained = messages.as_tensors(arrays, layout)
            if trained is None or not trained.is_finite():
                raise ValueError("its update is not finite")
            return trained

        task = Train(**self._fields(client), round=epoch)
        return Question(task, self._payload(weights), read, 2 * layout.nbytes)

    def _probe(self, client: Member, round: int, payload: bytes) -> Question:
        val = self.sample is not None
        task = Probe(
            **self._fields(client), round=round, measures_norms=self.measures_norms, val=val
        )
        norms = sum(each.numel() for each in statistics(self._learner.network).values())
        most = 2 * Sums.most(*self._shape) + 64 * norms
        return Question(task, payload, partial(self._read, task), most)

    def _fields(self, client: Member) -> dict[str, Any]:
        fields = {"site": client.index, "stage": self.stage, "blueprint": self.blueprint}
        return fields | {"sample": self.sample}

    @cached_property
    def _shape(self) -> tuple[int, int]:
        """Features and classes."""
        weight = last_linear(self._learner.network)[1].weight
        return weight[0].numel(), len(weight)

    def _read(self, task: Probe, _: object, arrays: Arrays) -> Pooled:
        live = statistics(self._learner.network) if task.measures_norms and not task.val else {}
        norms = {x: arrays[NORMS + x] for x in live if x in self._learner.travelling.order}
        if any(norms[x].shape != live[x].shape or not np.isfinite(norms[x]).all() for x in norms):
            raise ValueError("its BN statistics are not finite, or have the wrong size")
        val = Sums.read(arrays, "val", *self._shape) if task.val else None
        return Pooled(Sums.read(arrays, "train", *self._shape), val, norms)


def _added(total: Pooled, own: Pooled, share: float) -> Pooled:
    norms = {name: each + share * (own.norms[name] - each) for name, each in total.norms.items()}
    return Pooled(total.train + own.train, total.val and own.val and total.val + own.val, norms)
