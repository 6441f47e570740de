"""From a round's updates to the next global tensors: an average, private or plain, then a rule."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fednas.federation.parts import Part
from fednas.federation.server import Sent, Server
from fednas.federation.server_rules import ServerRule
from fednas.federation.state import Snapshot
from fednas.learners import hooks
from fednas.learners.supervised import Learner
from fednas.tensors import Layout, Tensors


@dataclass(frozen=True)
class Aggregation:
    server: Server
    rule: ServerRule
    learner: Learner
    parts: Sequence[Part]  # of the clients that may send
    clients: int  # K, which counts those too that were not sampled

    def after(self, before: Snapshot, updates: Iterable[Sent]) -> tuple[Tensors, Tensors | None]:
        """The global tensors after the next round, and the state of the server's rule."""
        previous, hook = before.shared, self.learner.server_step
        frozen = {name for part in self.parts for name in part.frozen.names}
        moving = previous.only(set(previous) - frozen)  # privacy's noise would move the others
        increments = moving.only(set(filter(self.learner.is_increment, moving)))
        gained, sent = torch.zeros_like(increments.flat, dtype=torch.float64), set[Layout]()

        def watched() -> Iterator[Sent]:
            for update in updates:
                sent.add(update.tensors.layout)
                if all(name in update.tensors for name in increments):
                    gained.add_(update.tensors.select(increments.layout).flat)
                yield update

        average = previous.updated(self.server.aggregate(moving, watched(), before.round + 1))
        average = average.updated(increments.with_values(increments.flat + gained / self.clients))
        average = average.updated(hooks.tensors(hook, hook(previous, average), previous.layout))
        if type(self.rule) is ServerRule:
            return average, None
        moved = {name for part in self.parts for name in part.weights}
        if not self.server.hides_senders:  # a tensor that nobody trained stays, as does its state
            moved &= {name for layout in sent for name in layout.names}
        return _stepped(self.rule, before, average, previous.layout.positions(moved))


def _stepped(
    rule: ServerRule, before: Snapshot, average: Tensors, moved: Tensor
) -> tuple[Tensors, Tensors | None]:
    previous = before.shared.flat
    # Rounded as the weights are, here and not in the checkpoint, so that resuming changes nothing.
    whole = {
        kind: before.server[kind].clone() if before.server else torch.full_like(previous, start)
        for kind, start in rule.initial_state().items()
    }
    state = {kind: values[moved].double() for kind, values in whole.items()}
    weights, values = previous[moved].double(), average.flat.to(torch.float64, copy=True)
    stepped = rule.step(weights, values[moved] - weights, state)
    if not (isinstance(stepped, Tensor) and stepped.shape == weights.shape):
        raise hooks.mistake(rule.step, "the next weights, as a vector like `weights`", stepped)
    values[moved] = stepped.double()
    for kind in whole:
        whole[kind][moved] = state[kind].to(previous.dtype)
    return average.with_values(values), Tensors.of(whole) if whole else None
