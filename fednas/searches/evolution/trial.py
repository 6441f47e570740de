"""Trains a search's candidate briefly before it is scored, passing it from client to client.

The clients train in turn, since averaging so few steps would waste most of them.
"""

from collections.abc import Sequence

import numpy as np

from fednas.federation.channel import Channel, Request
from fednas.federation.roster import Member
from fednas.heads.solver import HeadSolver
from fednas.site.messages import Arrays, as_arrays, as_tensors, packed
from fednas.site.training import Train, Update


def trial_weights(
    channel: Channel, solver: HeadSolver, clients: Sequence[Member], epochs: int, images: int
) -> Arrays:
    """Train a candidate at each client in turn, and return its weights afterwards.

    The coordinator reads each client's weights, so secure aggregation refuses this.

    Args:
        channel: Sends tasks to the clients.
        solver: Holds the candidate's network and starting weights.
        clients: Those that train, in order.
        epochs: How often each client is visited.
        images: The most training images that a client uses on a visit.
    """
    weights = solver.weights
    for epoch in range(1, epochs + 1):
        for client in clients:
            (trained,) = channel.ask([trial_request(solver, client, epoch, weights, images)])
            weights = trained or weights
    return weights


def trial_request(
    solver: HeadSolver, client: Member, epoch: int, weights: Arrays, images: int
) -> Request:
    """Make the request that one client train a candidate for an epoch.

    Args:
        solver: Holds the candidate's network.
        client: The client that trains.
        epoch: The number of this visit, from 1.
        weights: The weights that it starts from, by name.
        images: The most training images that it uses.
    """
    layout = solver.sent_layout

    def read(update: Update, arrays: Arrays) -> dict[str, np.ndarray]:
        """Check a client's answer, and return its weights, or nothing if it withheld them."""
        if update.withheld:
            return {}
        trained = as_tensors(arrays, layout)
        if trained is None or not trained.is_finite():
            raise ValueError("its update is not finite")
        return as_arrays(trained, layout)

    task = Train(**solver.task_fields(client) | {"round": epoch}, max_images=images)
    return Request(task, packed(weights), read, 2 * layout.nbytes)
