"""A candidate's brief training, from client to client. Averaging so few steps would waste most."""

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
    """Pass the solver's network through those clients, and give its weights afterwards.

    The coordinator reads each client's weights, so secure aggregation refuses this.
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
    layout = solver.travelling

    def read(update: Update, arrays: Arrays) -> dict[str, np.ndarray]:
        if update.withheld:
            return {}
        trained = as_tensors(arrays, layout)
        if trained is None or not trained.is_finite():
            raise ValueError("its update is not finite")
        return as_arrays(trained, layout)

    task = Train(**solver.task_fields(client) | {"round": epoch}, max_images=images)
    return Request(task, packed(weights), read, 2 * layout.nbytes)
