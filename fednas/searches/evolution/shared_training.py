"""One store of weights for a whole space, trained a drawn network at a time (Guo et al., 2020)."""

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
    cover: Sequence[Blueprint]  # networks that between them hold every tensor
    drawn: Callable[[int], Federated]  # for a round, with each client's network of that round

    def initial_state(self) -> State:
        sharings = (each.build(own_file=self.previous.own_file).sharing for each in self.cover)
        return State(Snapshot(0, Tensors.union([each.first_global() for each in sharings])))

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        drawn = self.drawn(state.round + 1)
        for part in drawn.parts(drawn.server.sample(drawn.members, state.round + 1)):
            if name := state.latest.shared.layout.first_lacking(part.on_server):
                raise FedNASError(
                    f"A network of this space has a tensor {name} that the networks of its "
                    "`cover` lack, or hold smaller. Add such a network to `cover`."
                )
        return drawn.round(state, channel)

    def hand_over(self, state: State) -> StageResult:
        return replace(self.previous, weights=dict(state.latest.shared))

    def loads(self) -> Iterator[Load | Passes]:
        return self.drawn(1).loads()
