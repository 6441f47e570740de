"""From a round's updates to the next global tensors: an average, private or plain, then a rule."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fednas.federation.server import Sent, Server
from fednas.federation.server_rules import ServerRule
from fednas.federation.state import Snapshot
from fednas.tensors import Layout, Tensors


class Roles(NamedTuple):
    """The shared tensors that are not plainly averaged, by name."""

    weights: tuple[str, ...]  # w, which the server's rule moves
    frozen: tuple[str, ...]
    increments: tuple[str, ...]  # see `Learner.is_increment`


def aggregated(
    before: Snapshot,
    updates: Iterable[Sent],
    roles: Roles,
    server: Server,
    rule: ServerRule,
    correct: Callable[[Tensors, Tensors], Tensors],
    clients: int,
) -> tuple[Tensors, Tensors | None]:
    """The global tensors after the next round, and the state of the server's rule."""
    previous, layout = before.shared, before.shared.layout
    sent: set[Layout] = set()
    increments = torch.zeros(len(previous.flat) if roles.increments else 0, dtype=torch.float64)
    summed = layout.positions(roles.increments)

    def watched() -> Iterator[Sent]:
        for update in updates:
            sent.add(update.tensors.layout)
            if roles.increments and all(name in update.tensors for name in roles.increments):
                own = update.tensors.layout.positions(roles.increments)
                increments[summed] += update.tensors.flat[own]
            yield update

    average = server.aggregate(previous, watched(), before.round + 1)
    if roles.frozen or roles.increments:
        values = average.flat.double().clone()
        frozen = layout.positions(roles.frozen)  # which privacy's noise would move
        values[frozen] = previous.flat[frozen].double()
        values[summed] = previous.flat[summed] + increments[summed] / clients
        average = average.with_values(values)
    average = correct(previous, average)
    if type(rule) is ServerRule:
        return average, None
    # A tensor that nobody trained stays as it is, and so does its state.
    trained = set(roles.weights) if server.hides_senders else set()
    trained.update(name for each in sent for name in each.names)
    moved = layout.positions(tuple(name for name in roles.weights if name in trained))
    return _stepped(rule, before, average, moved)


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
    weights, values = previous[moved].double(), average.flat.double().clone()
    values[moved] = rule.step(weights, values[moved] - weights, state)
    for kind in whole:
        whole[kind][moved] = state[kind].to(previous.dtype)
    return average.with_values(values), Tensors.of(whole) if whole else None
