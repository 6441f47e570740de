"""One store of weights for a whole space, trained a drawn network at a time (Guo et al., 2020)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fednas.errors import FedNASError
from fednas.federation.loop import train_round
from fednas.federation.phase import Phase
from fednas.federation.preparation import Preparation
from fednas.federation.state import Row, Shelf, Snapshot, State
from fednas.federation.tasks import Blueprint, Execute
from fednas.tensors import Tensors


@dataclass
class SharedTraining(Preparation):
    name = "shared"

    rounds: int
    clients_per_round: int
    cover: Sequence[Blueprint]  # networks that between them hold every tensor
    drawn: Callable[[int], Phase]  # for a round, with each client's network of that round

    @property
    def tasks_per_round(self) -> int:
        return self.clients_per_round

    def initial_state(self) -> State:
        return State(Snapshot(0, Tensors.union([each.build().dump() for each in self.cover])))

    def round(self, state: State, execute: Execute, shelf: Shelf) -> tuple[Tensors, Row]:
        phase = self.drawn(state.round + 1)
        for client in phase.server.sample(phase.members, state.round + 1):
            if name := state.latest.shared.layout.first_lacking(phase.layout(client)):
                raise FedNASError(
                    f"A network of this space has a tensor {name} that the networks of its "
                    "`cover` lack, or hold smaller. Add such a network to `cover`."
                )
        latest, row = train_round(state.latest, phase, execute, shelf)
        return latest.shared, row
