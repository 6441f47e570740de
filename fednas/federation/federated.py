"""The stage that trains: sampled clients train the global model, and the server averages them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from fednas.federation import evaluate
from fednas.federation.aggregation import Roles, aggregated
from fednas.federation.line import Line, Question
from fednas.federation.parts import Part
from fednas.federation.roster import Member, Roster, largest_first
from fednas.federation.server import Sent, Server
from fednas.federation.server_rules import FEDAVG, ServerRule
from fednas.federation.stage import HEADLINE_SCORES, Handover, Load, Stage
from fednas.federation.state import MACS, SCORING_TRAFFIC, SECONDS, Row, Snapshot, State
from fednas.learners.supervised import Learner
from fednas.models.architecture import is_architecture
from fednas.seeding import stream
from fednas.site.blueprint import Blueprint
from fednas.site.messages import Arrays, Criterion, Score, Train, Update
from fednas.spaces.budget import Cost
from fednas.tensors import Layout, Tensors

PATIENCE = 3  # rounds in a row without one good update, before a sampled run gives up
TIMED_NETWORKS = 3
COLUMNS = {*HEADLINE_SCORES, *SCORING_TRAFFIC, SECONDS, MACS, "phase", "round", "left_out"}
COLUMNS |= {"bytes_up", "bytes_down", "dropped", "absent", "unscored"}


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
        if blueprint.key not in self._parts:
            mark = self.marks.get(genotype, "")
            self._parts[blueprint.key] = Part(blueprint, self.given, genotype, mark)
        return self._parts[blueprint.key]

    def parts(self, clients: Sequence[Member]) -> list[Part]:
        return list(dict.fromkeys(self.part(client.index) for client in clients))

    def initial_state(self) -> State:
        firsts = [part.first_global() for part in self.parts(self.roster.clients)]
        return State(Snapshot(0, Tensors.union(firsts)))

    def round(self, state: State, line: Line) -> tuple[Snapshot, Row]:
        before, round = state.latest, state.round + 1
        sampled = largest_first(self.server.sample(self.members, round))
        draws = stream(self.server.seed, "dropout", round).random(len(self.roster.clients))
        asked = [client for client in sampled if draws[client.index] >= self.dropout]
        dropped = [client for client in sampled if draws[client.index] < self.dropout]
        line.down += sum(self.training(client, state).message.nbytes for client in dropped)
        personal = dict(before.personal)
        logged: dict[str | None, list[tuple[float, int]]] = defaultdict(list)

        def updates() -> Iterator[Sent]:
            answers = line.ask(self.training(client, state) for client in asked)
            for client, answer in zip(asked, answers, strict=True):
                if answer is not None:
                    update, tensors = answer
                    personal.update({client.index: update.personal} if update.personal else {})
                    for name, value in {None: update.loss, **update.logged}.items():
                        logged[name].append((value, client.train))
                    yield Sent(client.train, tensors)

        rules = self.server, self.rule, self.learner.server_step
        shared, server = aggregated(before, updates(), self.roles, *rules, len(self.members))
        self._forget_payloads()
        means = {name: _weighted_mean(pairs) for name, pairs in logged.items()}
        row: Row = {"clients": len(asked) - len(line.absent)}
        row |= {"dropped": len(dropped)} if self.dropout else {}
        row["train_loss"] = means.pop(None, None)
        if (model := self.as_model(shared)) is not None:
            row |= self.learner.describe_shared(model)
        taken = COLUMNS | row.keys()
        row |= {f"logged/{name}" if name in taken else str(name): means[name] for name in means}
        return Snapshot(round, shared, personal, server), row

    def training(self, client: Member, state: State) -> Question:
        before, part = state.latest, self.part(client.index)
        kept = before.personal.get(client.index)
        task = Train(
            site=client.index,
            stage=self.folder,
            round=before.round + 1,
            blueprint=part.blueprint,
            personal=kept,
            selected=state.selected.snapshot.personal.get(client.index) if state.selected else None,
        )

        def read(update: Update, arrays: Arrays) -> tuple[Update, Tensors]:
            return update, part.sent(update, arrays, before.shared, self.learner.decompress)

        return Question(task, part.payload(before.shared, is_new=not kept), read, part.most)

    def scoring(self, client: Member, snapshot: Snapshot, **changes: Any) -> Question:
        part, kept = self.part(client.index), snapshot.personal.get(client.index)
        # The global model has met none of an unseen client's images.
        everything = client.index in self.unseen and not self.personalized
        fields: dict[str, Any] = {
            "images": "all" if everything else "held out" if self.tested else "val",
            "personalize": self.personalized,
            "keep_better": self.keep_better,
            "stores": self.stores and client.train > 0,
        }
        task = Score(
            site=client.index,
            stage=self.folder,
            round=snapshot.round,
            blueprint=part.blueprint,
            personal=kept,
            **fields | changes,
        )
        payload = part.payload(snapshot.shared, is_new=not kept)
        return Question(task, payload, partial(evaluate.read, task, client), evaluate.most(client))

    def scoring_again(self, client: Member, snapshot: Snapshot, before: Row) -> Question:
        """It stores the model that gave those scores, whichever rule chose that one."""
        if before.get("own_norms"):
            return self.scoring(client, snapshot)
        personalize = self.personalized and not before.get("kept_global")
        return self.scoring(client, snapshot, personalize=personalize, keep_better=None)

    def scores(self, state: State, line: Line) -> dict[str, Any] | None:
        selected = state.selected and state.selected.snapshot.round
        answers = line.ask(self.scoring(x, state.latest, selected=selected) for x in self._scored)
        scored = zip(self._scored, answers, strict=True)
        scores = evaluate.pooled(scored, self.roster, self.unseen, self.personalized, self.tested)
        self._forget_payloads()
        return scores

    def as_model(self, shared: Tensors) -> Tensors | None:
        """The global tensors, with the start's for those that stay local. None if α does."""
        sharing = self.learner.sharing
        if sharing is None or not sharing.local or shared.layout != self._global_layout:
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
        unanswered = reason and state.round and not any(row["clients"] for row in state.history)
        return "unanswered" if unanswered else reason

    def cost(self, index: int) -> Cost:
        return self.part(index).cost

    def findings(self, state: State) -> dict[str, Any]:
        is_one = len(self.parts(self.roster.clients)) == 1
        return {"genotype": self.blueprints[0].network.genotype if is_one else None}

    def hand_over(self, state: State) -> Handover:
        return self.given

    def loads(self) -> Iterator[Load]:
        state, rate = self.initial_state(), self.tasks_per_round / len(self.members)
        scorings = max(1, math.ceil(self.rounds / self.eval_every)) if self.eval_every else 0
        # A few networks stand for all.
        timed = self.parts(self.members)[:TIMED_NETWORKS]
        for part in timed:

            def like(client: Member, part: Part = part) -> bool:
                own = self.part(client.index)
                return part is (own if own in timed else timed[0])

            trained = list(filter(like, self.members))
            yield Load(self.training(trained[0], state), trained, self.rounds * rate)
            scored = list(filter(like, self._scored))
            yield Load(self.scoring(trained[0], state.latest, stores=False), scored, scorings)

    @cached_property
    def roles(self) -> Roles:
        parts = self.parts(self.roster.clients)
        names = sorted({name for part in parts for name in part.on_server.names})
        weights = {name for part in parts for name in part.weights if not is_architecture(name)}
        frozen = {name for part in parts for name in part.frozen.names}
        increments = filter(self.learner.is_increment, names)
        return Roles(tuple(sorted(weights)), tuple(sorted(frozen)), tuple(increments))

    @cached_property
    def _global_layout(self) -> Layout:
        return self.learner.first_global().layout

    @cached_property
    def _scored(self) -> list[Member]:
        if not self.tested:
            return largest_first(self.members)
        return [*self.roster.testers, *largest_first(self.roster.clients)]

    def _forget_payloads(self) -> None:
        for part in self._parts.values():
            part.forget_payloads()


def _weighted_mean(pairs: list[tuple[float, int]]) -> float:
    """Not their sum first, which a site's huge figure could overflow."""
    total = sum(images for _, images in pairs)
    return sum(value * (images / total) for value, images in pairs)
