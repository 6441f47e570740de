"""Turns the sum of a round's client updates into the next global model.

The updates are first averaged, with noise under differential privacy. The learner's `server_step`
hook may then change that average, and last the server rule (such as FedAdam) steps the weights.
"""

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
    """The server's work at the end of one round.

    Attributes:
        server: Averages the updates, plainly or privately.
        rule: The server optimizer, which moves the weights towards that average.
        learner: The server's instance of the training method, for its hooks.
        parts: Which global tensors belong to each network whose clients may send an update.
        clients: The number of clients that train in the run (K), whether sampled or not.
    """

    server: Server
    rule: ServerRule
    learner: Learner
    parts: Sequence[Part]
    clients: int

    def layout(self, shared: Tensors) -> Layout:
        """Return the names and shapes of those global tensors (`shared`) that clients may send.

        The round changes only these, so privacy's noise never moves a frozen tensor.
        """
        sent_names = {name for part in self.parts for name in part.on_server.names}
        return shared.layout.part(sent_names)

    def apply(
        self, before: Snapshot, total: Total, of_changes: bool
    ) -> tuple[Tensors, Tensors | None]:
        """Compute the global tensors after a round.

        Args:
            before: The global tensors and the rule's state that the round began with.
            total: The weighted sum of the clients' updates.
            of_changes: Whether `total` sums changes to the tensors, rather than trained values.

        Returns:
            The new global tensors, and the new state of the server rule, if it has one.
        """
        previous = before.shared
        sent = previous.select(total.layout)
        values = self.server.average(sent.flat, total, of_changes, before.round + 1)
        # Increments, such as SCAFFOLD's control variates, are added up and divided by K instead.
        increments = sent.layout.positions(set(filter(self.learner.is_increment, sent)))
        values[increments] = sent.flat[increments] + total.sums[increments] / self.clients
        average = previous.updated(sent.with_values(values))

        hook = self.learner.server_step
        average = average.updated(hooks.as_tensors(hook, hook(previous, average), previous.layout))
        if type(self.rule) is ServerRule:  # plain FedAvg
            return average, None

        weight_names = {name for part in self.parts for name in part.weight_names}
        if not self.server.hides_senders:  # a tensor that nobody trained stays, as does its state
            weight_names = {name for name in weight_names if total.weight_of(name)}
        return _step_rule(self.rule, before, average, previous.layout.positions(weight_names))


def _step_rule(
    rule: ServerRule, before: Snapshot, average: Tensors, positions: Tensor
) -> tuple[Tensors, Tensors | None]:
    """Take one step of the server optimizer.

    Args:
        rule: The server optimizer.
        before: The global tensors and the rule's state that the round began with.
        average: The global tensors as the clients' average has them.
        positions: The indices in the flat vector that the rule moves. The rest keep the average.

    Returns:
        The new global tensors, and the rule's new state, if it has one.
    """
    previous = before.shared.flat
    # The state is rounded to the weights' precision here, and not only in the checkpoint, so that
    # resuming changes nothing.
    full_state = {
        kind: before.server[kind].clone() if before.server else torch.full_like(previous, start)
        for kind, start in rule.initial_state().items()
    }
    state = {kind: values[positions].double() for kind, values in full_state.items()}
    weights = previous[positions].double()
    values = average.flat.to(torch.float64, copy=True)
    stepped = rule.step(weights, values[positions] - weights, state)
    if not (isinstance(stepped, Tensor) and stepped.shape == weights.shape):
        raise hooks.wrong_result_error(
            rule.step, "the next weights, as a vector like `weights`", stepped
        )
    values[positions] = stepped.double()
    for kind in full_state:
        full_state[kind][positions] = state[kind].to(previous.dtype)
    return average.with_values(values), Tensors.of(full_state) if full_state else None
