"""One stretch of federated training, such as the search: who trains what, and how it is scored."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from torch import Tensor

from fednas.data.augment import Augmentation
from fednas.data.splits import Client, Federation
from fednas.federation.ending import EarlyEnd
from fednas.federation.server import Server
from fednas.federation.server_rules import FEDAVG, ServerRule
from fednas.federation.state import Shelf, Snapshot, State
from fednas.federation.tasks import Blueprint, Score, Train
from fednas.learners.supervised import Learner
from fednas.models.architecture import is_architecture
from fednas.seeding import stream
from fednas.tensors import Layout, Tensors

Criterion = Literal["accuracy", "balanced_accuracy", "last"]


class Roles(NamedTuple):
    """The shared tensors that are not plainly averaged, by name."""

    weights: tuple[str, ...]  # w, which the server's rule moves
    frozen: tuple[str, ...]
    increments: tuple[str, ...]  # see `Learner.is_increment`


class _Start(NamedTuple):
    shared: Tensors  # the union of the clients' initial tensors
    layouts: dict[str, Layout]  # each blueprint's part of it
    trainable: dict[str, bool]  # for each parameter


@dataclass(frozen=True)
class Phase:
    name: str
    federation: Federation
    augmentation: Augmentation
    blueprints: Sequence[Blueprint]  # by client; one object repeated, unless networks differ
    server: Server
    personalized: bool = False
    eval_every: int = 10
    select: Criterion = "accuracy"
    tested: bool = True  # False when a later phase makes the model that is tested
    rule: ServerRule = FEDAVG
    unseen: frozenset[int] = frozenset()  # clients that never train
    dropout: float = 0.0
    early_end: EarlyEnd = field(default_factory=EarlyEnd)

    @property
    def rounds(self) -> int:
        return self.blueprints[0].settings.rounds

    @cached_property
    def learner(self) -> Learner:
        """The server's own instance, on the CPU."""
        return self.blueprints[0].build()

    @cached_property
    def members(self) -> list[Client]:
        return [client for client in self.federation.clients if client.index not in self.unseen]

    @cached_property
    def roles(self) -> Roles:
        names, trainable = self._start.shared.layout.names, self._start.trainable
        return Roles(
            tuple(name for name in names if trainable.get(name) and not is_architecture(name)),
            tuple(name for name in names if not trainable.get(name, True)),
            tuple(filter(self.learner.is_increment, names)),
        )

    def answering(self, sampled: Sequence[Client], round: int) -> list[Client]:
        draws = stream(self.server.seed, "dropout", round).random(len(self.federation.clients))
        return [client for client in sampled if draws[client.index] >= self.dropout]

    def ended_by(self, state: State) -> str | None:
        """Why no round follows this state, if none does."""
        if state.diverged:
            return "divergence"
        if state.round >= self.rounds:
            return "rounds"
        return self.early_end.reason(state, self.eval_every)

    def as_model(self, shared: Tensors) -> Tensors | None:
        """The global tensors, with the start's for those that stay local. None if α does."""
        sharing = self.learner.sharing
        if sharing is None or shared.layout != sharing.travelling:
            return shared
        return None if any(map(is_architecture, sharing.local)) else sharing.initial.updated(shared)

    def initial_state(self) -> State:
        return State(Snapshot(0, self._start.shared))

    def train_task(self, client: Client, snapshot: Snapshot, shelf: Shelf) -> Train:
        return Train(round=snapshot.round + 1, **self._inputs(client, snapshot, shelf))

    def score_task(self, client: Client, snapshot: Snapshot, shelf: Shelf) -> Score:
        inputs = self._inputs(client, snapshot, shelf)
        return Score(round=snapshot.round, personalize=self.personalized, **inputs)

    def layout(self, client: Client) -> Layout:
        """The shared tensors that this client receives and sends."""
        return self._start.layouts[self.blueprints[client.index].key]

    def _inputs(self, client: Client, snapshot: Snapshot, shelf: Shelf) -> dict[str, Any]:
        reference = snapshot.personal.get(client.index)
        return {
            "blueprint": self.blueprints[client.index],
            "pixels": self.federation.images.pixels,
            "augmentation": self.augmentation,
            "client": client,
            "shared": snapshot.shared.select(self.layout(client)),
            "personal": None if reference is None else shelf.get(reference),
        }

    @cached_property
    def _start(self) -> _Start:
        union: dict[str, Tensor] = {}
        layouts: dict[str, Layout] = {}
        trainable: dict[str, bool] = {}
        for key, blueprint in {each.key: each for each in self.blueprints}.items():
            learner = blueprint.build()
            initial = learner.first_message()
            layouts[key] = initial.layout
            trainable |= {n: each.requires_grad for n, each in learner.network.named_parameters()}
            union.update({name: initial[name].clone() for name in initial if name not in union})
        return _Start(Tensors.of(union), layouts, trainable)


def largest_first(clients: Iterable[Client]) -> list[Client]:
    """The one order in which clients start and are summed, on every executor."""
    return sorted(clients, key=lambda client: (-len(client.train), client.index))
