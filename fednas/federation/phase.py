"""One stretch of federated training, such as the search: who trains what, and how it is scored."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from fednas.data.augment import Augmentation
from fednas.data.splits import Client, Federation
from fednas.federation.ending import EarlyEnd
from fednas.federation.server import Server
from fednas.federation.server_rules import FEDAVG, ServerRule
from fednas.federation.state import Shelf, Snapshot, State
from fednas.federation.tasks import Blueprint, Criterion, Score, Start, Train, Update
from fednas.learners.norms import statistics
from fednas.learners.sharing import head
from fednas.learners.supervised import Learner
from fednas.models.architecture import is_architecture
from fednas.seeding import stream
from fednas.tensors import Layout, Tensors


class Roles(NamedTuple):
    """The shared tensors that are not plainly averaged, by name."""

    weights: tuple[str, ...]  # w, which the server's rule moves
    frozen: tuple[str, ...]
    increments: tuple[str, ...]  # see `Learner.is_increment`


class _Part(NamedTuple):
    """One blueprint's part of the global tensors."""

    on_server: Layout
    on_client: Layout  # the same, without the blueprint's mark
    trainable: dict[str, bool]  # for each parameter, and each buffer of a frozen backbone
    has_personal: bool  # whether it keeps some of its first weights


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
    start: Start | None = None
    keep_better: Criterion | None = None
    _parts: dict[str, _Part] = field(default_factory=dict, init=False, repr=False, compare=False)
    _personals: dict[str, Tensors | None] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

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
        parts = [self._part(blueprint) for blueprint in self._distinct]
        names = sorted({name for part in parts for name in part.on_server.names})
        trainable = {name: trains for part in parts for name, trains in part.trainable.items()}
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
        """The union of the clients' initial tensors."""
        firsts = [
            Tensors(self._part(each).on_server, each.build(start=self.start).first_message().flat)
            for each in self._distinct
        ]
        return State(Snapshot(0, Tensors.union(firsts)))

    def train_task(self, client: Client, snapshot: Snapshot, shelf: Shelf) -> Train:
        return Train(round=snapshot.round + 1, **self._inputs(client, snapshot, shelf))

    def score_task(self, client: Client, snapshot: Snapshot, shelf: Shelf) -> Score:
        inputs = self._inputs(client, snapshot, shelf)
        inputs |= {"personalize": self.personalized, "keep_better": self.keep_better}
        return Score(round=snapshot.round, **inputs)

    def filed(self, update: Update) -> Update:
        """With the names under which the server keeps its tensors."""
        if not (blueprint := self.blueprints[update.client]).mark:
            return update
        return replace(update, shared=Tensors(self._part(blueprint).on_server, update.shared.flat))

    def layout(self, client: Client) -> Layout:
        """The shared tensors that this client receives and sends."""
        return self._part(self.blueprints[client.index]).on_server

    def _inputs(self, client: Client, snapshot: Snapshot, shelf: Shelf) -> dict[str, Any]:
        blueprint, reference = self.blueprints[client.index], snapshot.personal.get(client.index)
        part = self._part(blueprint)
        shared = snapshot.shared.select(part.on_server)
        return {
            "blueprint": blueprint,
            "pixels": self.federation.images.pixels,
            "augmentation": self.augmentation,
            "client": client,
            "shared": Tensors(part.on_client, shared.flat) if blueprint.mark else shared,
            "personal": shelf.get(reference) if reference else self._first_personal(blueprint),
        }

    def _first_personal(self, blueprint: Blueprint) -> Tensors | None:
        """A worker knows the random weights that it builds, and no others."""
        if not (self.start and self._part(blueprint).has_personal):
            return None
        if blueprint.key not in self._personals:
            self._personals[blueprint.key] = blueprint.build(start=self.start).first_personal()
        return self._personals[blueprint.key]

    @cached_property
    def _distinct(self) -> list[Blueprint]:
        return list({each.key: each for each in self.blueprints}.values())

    def _part(self, blueprint: Blueprint) -> _Part:
        if blueprint.key not in self._parts:
            learner = self.learner if blueprint is self.blueprints[0] else blueprint.build()
            network, own = learner.network, learner.first_message().layout
            apart = {*head(network), *statistics(network)} if blueprint.mark else set()
            marked = own.marked(apart, blueprint.mark)
            trains = {name: each.requires_grad for name, each in network.named_parameters()}
            if blueprint.settings.freeze_backbone:
                trains |= {name: False for name, _ in network.named_buffers()}
            pairs = zip(own.names, marked.names, strict=True)
            trainable = {its: trains[name] for name, its in pairs if name in trains}
            has_personal = learner.first_personal() is not None
            self._parts[blueprint.key] = _Part(marked, own, trainable, has_personal)
        return self._parts[blueprint.key]


def largest_first(clients: Iterable[Client]) -> list[Client]:
    """The one order in which clients start and are summed, on every executor."""
    return sorted(clients, key=lambda client: (-len(client.train), client.index))
