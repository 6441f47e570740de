"""From a round's total to the next global tensors: an average, private or plain, then a rule."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fednas.federation.parts import Part
from fednas.federation.server import Server
from fednas.federation.server_rules import ServerRule
from fednas.federation.state import Snapshot
from fednas.federation.total import Total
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

    def layout(self, shared: Tensors) -> Layout:
        """Give the tensors that a round can change. Privacy's noise must not move the others."""
        travelling = {name for part in self.parts for name in part.on_server.names}
        return shared.layout.part(travelling)

    def after(
        self, before: Snapshot, total: Total, of_changes: bool
    ) -> tuple[Tensors, Tensors | None]:
        """Give the global tensors after the next round, and the state of the server's rule.

        Args:
            of_changes: Whether the total is of changes, or of the trained values.
        """
        previous, hook = before.shared, self.learner.server_step
        moving = previous.select(total.layout)
        values = self.server.average(moving.flat, total, of_changes, before.round + 1)
        increments = moving.layout.positions(set(filter(self.learner.is_increment, moving)))
        values[increments] = moving.flat[increments] + total.sums[increments] / self.clients
        average = previous.updated(moving.with_values(values))
        average = average.updated(hooks.tensors(hook, hook(previous, average), previous.layout))
        if type(self.rule) is ServerRule:
            return average, None
        moved = {name for part in self.parts for name in part.weights}
        if not self.server.hides_senders:  # a tensor that nobody trained stays, as does its state
            moved = {name for name in moved if total.weight_of(name)}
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
