"""The stage that trains: sampled clients train the global model, and the server averages them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, lru_cache, partial
from typing import Any

from fednas.federation import evaluate
from fednas.federation.aggregation import Aggregation
from fednas.federation.channel import Channel, Request
from fednas.federation.parts import Part
from fednas.federation.roster import Member, Roster, largest_first
from fednas.federation.server import Sent, Server
from fednas.federation.server_rules import FEDAVG, ServerRule
from fednas.federation.stage import HEADLINE_SCORES, Load, Passes, Stage, StageResult
from fednas.federation.state import MACS, SCORING_TRAFFIC, SECONDS, Row, Snapshot, State
from fednas.learners import hooks
from fednas.learners.supervised import Learner
from fednas.models.architecture import is_architecture
from fednas.seeding import stream
from fednas.site.blueprint import Blueprint
from fednas.site.messages import Arrays, Criterion, Score, Train, Update
from fednas.spaces.budget import Cost
from fednas.tensors import Tensors

PATIENCE = 3  # rounds in a row without one good update, before a sampled run gives up
TIMED_NETWORKS, KEPT_PAYLOADS = 3, 4
COLUMNS = {*HEADLINE_SCORES, *SCORING_TRAFFIC, SECONDS, MACS, "phase", "round", "left_out"}
COLUMNS |= {"bytes_up", "bytes_down", "dropped", "absent", "unscored", "clients"}


@dataclass(kw_only=True)
class Federated(Stage):
    roster: Roster
    blueprints: Sequence[Blueprint]  # by client
    server: Server
    rule: ServerRule = FEDAVG
    marks: dict[Any, str] = field(default_factory=dict)  # by genotype; see `Part`
    unseen: frozenset[int] = frozenset()  # clients that never train
    dropout: float = 0.0
    personalized: bool = False
    tested: bool = True  # False when a later stage makes the model that is tested
    keep_better: Criterion | None = None
    stores: bool = False  # whether sites keep the models that they score
    _parts: dict[str, Part] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def learner(self) -> Learner:
        """The server's own instance, on the CPU."""
        return self.blueprints[0].build(own_file=self.given.own_file)

    @cached_property
    def members(self) -> list[Member]:
        return [client for client in self.roster.clients if client.index not in self.unseen]

    def part(self, index: int) -> Part:
        index = index if index < len(self.blueprints) else 0  # the test set meets the one network
        blueprint, genotype = self.blueprints[index], self.given.genotypes[index]
        if (key := blueprint.key) not in self._parts:
            self._parts[key] = Part(blueprint, self.given, genotype, self.marks.get(genotype, ""))
        return self._parts[key]

    def parts(self, clients: Sequence[Member]) -> list[Part]:
        return list(dict.fromkeys(self.part(client.index) for client in clients))

    def initial_state(self) -> State:
        firsts = [part.first_global() for part in self.parts(self.roster.clients)]
        return State(Snapshot(0, Tensors.union(firsts)))

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        before, round = state.latest, state.round + 1
        sampled = largest_first(self.server.sample(self.members, round))
        draws = stream(self.server.seed, "dropout", round).random(len(self.roster.clients))
        asked = [client for client in sampled if draws[client.index] >= self.dropout]
        dropped = [client for client in sampled if draws[client.index] < self.dropout]
        channel.down += sum(each.message.nbytes for each in self.trainings(dropped, state))
        updates: list[tuple[Member, Update]] = []

        def sent() -> Iterator[Sent]:
            for client, answer in zip(
                asked, channel.ask(self.trainings(asked, state)), strict=True
            ):
                if answer is not None:
                    updates.append((client, answer[0]))
                    yield Sent(client.train, answer[1])

        parts = self.parts(self.members if self.server.hides_senders else asked)
        aggregation = Aggregation(self.server, self.rule, self.learner, parts, len(self.members))
        shared, server = aggregation.after(before, sent())
        kept = {client.index: update.personal for client, update in updates if update.personal}
        row: Row = {"clients": len(asked) - len(channel.absent)}
        row |= {"dropped": len(dropped)} if self.dropout else {}
        row |= self._columns(shared, updates)
        return Snapshot(round, shared, {**before.personal, **kept}, server), row

    def trainings(self, clients: Iterable[Member], state: State) -> Iterator[Request]:
        before, selected = state.latest, state.selected.snapshot.personal if state.selected else {}

        def read(part: Part, update: Update, arrays: Arrays) -> tuple[Update, Tensors]:
            return update, part.sent(update, arrays, before.shared, self.learner)

        for client, part, fields, payload in self._addressed(clients, before):
            task = Train(**fields, round=before.round + 1, selected=selected.get(client.index))
            yield Request(task, payload, partial(read, part), part.most)

    def scorings(
        self, clients: Iterable[Member], snapshot: Snapshot, **changes: Any
    ) -> Iterator[Request]:
        common: Any = {"personalize": self.personalized, "keep_better": self.keep_better} | changes
        for client, _, fields, payload in self._addressed(clients, snapshot):
            fields["images"] = "held out" if self.tested else "val"
            if client.index in self.unseen and not self.personalized:
                fields["images"] = "all"  # the global model has met none of them
            fields["stores"] = self.stores and client.train > 0
            task = Score(**fields | common, round=snapshot.round)
            read = partial(evaluate.read, task, client)
            yield Request(task, payload, read, evaluate.most(client))

    def scoring_again(self, client: Member, snapshot: Snapshot, before: Row) -> Request:
        """It stores the model that gave those scores, whichever rule chose that one."""
        if before.get("own_norms"):
            return next(self.scorings([client], snapshot))
        personalize = self.personalized and not before.get("kept_global")
        return next(self.scorings([client], snapshot, personalize=personalize, keep_better=None))

    def scores(self, state: State, channel: Channel) -> dict[str, Any] | None:
        selected = state.selected and state.selected.snapshot.round
        answers = channel.ask(self.scorings(self._scored, state.latest, selected=selected))
        scored = zip(self._scored, answers, strict=True)
        return evaluate.pooled(scored, self.roster, self.unseen, self.personalized, self.tested)

    def as_model(self, shared: Tensors) -> Tensors | None:
        """The global tensors, with the start's for those that stay local. None if α does."""
        sharing = self.learner.sharing
        if not sharing.local or shared.layout != sharing.first_global().layout:
            return shared
        return None if any(map(is_architecture, sharing.local)) else sharing.initial.updated(shared)

    def is_stuck(self, history: Sequence[Row]) -> bool:
        """Whether every client has failed, or every sampled client for several rounds."""
        if len(history[-1]["left_out"]) == len(self.members):
            return True
        attempts = [row for row in history if row["clients"]]
        recent = attempts[-PATIENCE:]
        enough = len(recent) == PATIENCE or (len(history) == self.rounds and recent == attempts)
        return bool(recent) and enough and all(len(r["left_out"]) == r["clients"] for r in recent)

    def ended_by(self, state: State) -> str | None:
        reason = super().ended_by(state)
        if not (reason and state.history):
            return reason
        untrained = state.round and not any(row["clients"] for row in state.history)
        unscored = not state.diverged and not state.selected and "unscored" in state.history[-1]
        return "unanswered" if untrained or unscored else reason

    def cost(self, index: int) -> Cost:
        return self.part(index).cost

    def findings(self, state: State) -> dict[str, Any]:
        is_one = len(self.parts(self.roster.clients)) == 1
        return {"genotype": self.blueprints[0].network.genotype if is_one else None}

    def hand_over(self, state: State) -> StageResult:
        return self.given

    def loads(self) -> Iterator[Load | Passes]:
        state, rate = self.initial_state(), self.tasks_per_round / len(self.members)
        scorings = max(1, math.ceil(self.rounds / self.eval_every)) if self.eval_every else 0
        timed, groups = self.parts(self.members)[:TIMED_NETWORKS], defaultdict(list)
        for client in self._scored:  # a few networks stand for all
            part = self.part(client.index)
            groups[part if part in timed else timed[0]].append(client)
        for part, scored in groups.items():
            trained = [each for each in scored if each.train and each.index not in self.unseen]
            owners = [each for each in trained if self.part(each.index) is part]
            yield Load(next(self.trainings(owners, state)), trained, self.rounds * rate)
            yield Load(next(self.scorings(owners, state.latest, stores=False)), scored, scorings)

    @cached_property
    def _scored(self) -> list[Member]:
        if not self.tested:
            return largest_first(self.members)
        return [*self.roster.testers, *largest_first(self.roster.clients)]

    def _addressed(
        self, clients: Iterable[Member], snapshot: Snapshot
    ) -> Iterator[tuple[Member, Part, dict[str, Any], bytes]]:
        """With the fields that any task of theirs has, and a payload that clients share."""
        payload = lru_cache(KEPT_PAYLOADS)(lambda part, start: part.payload(snapshot.shared, start))
        for client in clients:
            part, kept = self.part(client.index), snapshot.personal.get(client.index)
            fields = {"site": client.index, "stage": self.folder, "blueprint": part.blueprint}
            with_start = part.needs_start and not kept
            yield client, part, fields | {"personal": kept}, payload(part, with_start)

    def _columns(self, shared: Tensors, updates: Sequence[tuple[Member, Update]]) -> Row:
        """The loss, what the learner says of the global model, and what its clients have logged."""
        row: Row = {"train_loss": _mean([(x.loss, client.train) for client, x in updates])}
        if (model := self.as_model(shared)) is not None:
            row |= hooks.numbers(self.learner.describe_shared, self.learner.describe_shared(model))
        logged, taken = defaultdict(list), COLUMNS | row.keys()
        for client, update in updates:
            for name, value in update.logged.items():
                logged[f"logged/{name}" if name in taken else name].append((value, client.train))
        return row | {name: _mean(pairs) for name, pairs in logged.items()}


def _mean(pairs: list[tuple[Any, int]]) -> float | None:
    """Weighted by images, and exact, so that no site's huge figure overflows the sum."""
    total = sum(Fraction(value) * images for value, images in pairs)
    return float(total / sum(images for _, images in pairs)) if pairs else None
