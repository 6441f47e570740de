"""Trains one set of weights for a whole search space (Guo et al., 2020).

In each round, every client trains a randomly drawn network, which is a slice of those weights. A
`State` holds the stage's latest weights and its history, and a `Channel` sends tasks to the
clients.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from fednas.errors import FedNASError
from fednas.federation.channel import Channel
from fednas.federation.federated import Federated
from fednas.federation.stage import Load, Passes, Stage, StageResult
from fednas.federation.state import Row, Snapshot, State
from fednas.site.blueprint import Blueprint
from fednas.tensors import Tensors


@dataclass(kw_only=True)
class SharedTraining(Stage):
    """The stage that trains the weights which the search's candidates inherit."""

    cover: Sequence[Blueprint]  # networks that between them hold every tensor
    stage_for_round: Callable[[int], Federated]  # FedAvg on the networks drawn for that round

    def initial_state(self) -> State:
        """Start from the union of the initial weights of the networks in `cover`."""
        sharings = (
            blueprint.build(own_file=self.previous.own_file).sharing for blueprint in self.cover
        )
        return State(Snapshot(0, Tensors.union([sharing.first_global() for sharing in sharings])))

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        """Run a round of FedAvg on freshly drawn networks. Return the new weights and metrics."""
        drawn = self.stage_for_round(state.round + 1)
        for part in drawn.parts(drawn.server.sample(drawn.members, state.round + 1)):
            if name := state.latest.shared.layout.first_lacking(part.on_server):
                raise FedNASError(
                    f"A network of this space has a tensor {name} that the networks of its "
                    "`cover` lack, or hold smaller. Add such a network to `cover`."
                )
        return drawn.round(state, channel)

    def hand_over(self, state: State) -> StageResult:
        """Pass the trained weights to the next stage."""
        return replace(self.previous, weights=dict(state.latest.shared))

    def loads(self) -> Iterator[Load | Passes]:
        """List the work for the forecast of the time, as if every round were like the first."""
        return self.stage_for_round(1).loads()
