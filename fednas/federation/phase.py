"""One stretch of federated training, such as the search: who trains what, and how it is scored."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from torch import Tensor

from fednas.data.augment import Augmentation
from fednas.data.splits import Client, Federation
from fednas.federation.server import Server
from fednas.federation.state import Shelf, Snapshot, State
from fednas.federation.tasks import Blueprint, Score, Train
from fednas.learners.supervised import Learner
from fednas.tensors import Layout, Tensors

Criterion = Literal["accuracy", "balanced_accuracy", "last"]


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

    @property
    def rounds(self) -> int:
        return self.blueprints[0].settings.rounds

    @cached_property
    def learner(self) -> Learner:
        """The server's own instance, on the CPU."""
        return self.blueprints[0].build()

    def initial_state(self) -> State:
        return State(Snapshot(0, self._start[0]))

    def train_task(self, client: Client, snapshot: Snapshot, shelf: Shelf) -> Train:
        return Train(round=snapshot.round + 1, **self._inputs(client, snapshot, shelf))

    def score_task(self, client: Client, snapshot: Snapshot, shelf: Shelf) -> Score:
        inputs = self._inputs(client, snapshot, shelf)
        return Score(round=snapshot.round, personalize=self.personalized, **inputs)

    def layout(self, client: Client) -> Layout:
        """The shared tensors that this client receives and sends."""
        return self._start[1][self.blueprints[client.index].key]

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
    def _start(self) -> tuple[Tensors, dict[str, Layout]]:
        """The union of the clients' initial tensors, and each blueprint's part of it."""
        union: dict[str, Tensor] = {}
        layouts = {}
        for key, blueprint in {each.key: each for each in self.blueprints}.items():
            initial = blueprint.build().initial_shared()
            layouts[key] = initial.layout
            union.update({name: initial[name].clone() for name in initial if name not in union})
        return Tensors.of(union), layouts


def largest_first(clients: Iterable[Client]) -> list[Client]:
    """The one order in which clients start and are summed, on every executor."""
    return sorted(clients, key=lambda client: (-len(client.train), client.index))
