"""The stage that trains: sampled clients train the global model, and the server averages them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, ClassVar

from fednas.errors import FedNASError
from fednas.federation import coverage, evaluate
from fednas.federation.aggregation import Aggregation
from fednas.federation.channel import Channel, Request
from fednas.federation.parts import Part
from fednas.federation.roster import Member, Roster, largest_first
from fednas.federation.server import Server
from fednas.federation.server_rules import FEDAVG, ServerRule
from fednas.federation.stage import HEADLINE_SCORES, Load, Passes, Stage, StageResult
from fednas.federation.state import (
    CPU_SECONDS,
    MACS,
    SCORING_TRAFFIC,
    SECONDS,
    Row,
    Selection,
    Snapshot,
    State,
)
from fednas.federation.sums import add_up
from fednas.federation.total import Term
from fednas.learners import hooks
from fednas.learners.supervised import Learner
from fednas.models.architecture import is_architecture
from fednas.seeding import stream
from fednas.site.addend import Addend
from fednas.site.blueprint import Blueprint
from fednas.site.messages import Arrays, Criterion, packed
from fednas.site.scoring import Score
from fednas.site.training import Train, Update, images_by_tensor, update_weights
from fednas.spaces.budget import Cost
from fednas.tensors import Tensors

PATIENCE = 3  # rounds in a row without one good update, before a sampled run gives up
TIMED_NETWORKS, KEPT_PAYLOADS = 3, 4
COLUMNS = {*HEADLINE_SCORES, *SCORING_TRAFFIC, SECONDS, MACS, "phase", "round", "left_out"}
COLUMNS |= {"bytes_up", "bytes_down", "dropped", "absent", "unscored", "clients", CPU_SECONDS}
COLUMNS |= {coverage.PARTIAL_PREFIX + name for name in HEADLINE_SCORES}


@dataclass(kw_only=True)
class Federated(Stage):
    heads_at_sites: ClassVar[bool] = False  # whether the global tensors lack the model's head

    roster: Roster
    blueprints: Sequence[Blueprint]  # by client
    server: Server
    rule: ServerRule = FEDAVG
    marks: dict[Any, str] = field(default_factory=dict)  # by genotype; see `Part`
    networks_apart: bool = False  # whether networks with different marks share no tensor at all
    costs: Sequence[Cost] = ()  # by client, where they have been measured
    unseen: frozenset[int] = frozenset()  # clients that never train, and are scored apart
    dropout: float = 0.0
    personalized: bool = False
    tested: bool = True  # False when a later stage makes the model that is tested
    keep_better: Criterion | None = None
    stores: bool = False  # whether sites keep the models that they score
    _parts: dict[str, Part] = field(default_factory=dict, init=False, repr=False)
    _payloads: list[tuple[Snapshot, Part, bool, bytes]] = field(
        default_factory=list, init=False, repr=False
    )

    @cached_property
    def learner(self) -> Learner:
        """The server's own instance, on the CPU."""
        return self.blueprints[0].build(own_file=self.previous.own_file)

    @cached_property
    def members(self) -> list[Member]:
        """The clients that train."""
        return self.roster.training_clients(self.unseen)

    @cached_property
    def scored_clients(self) -> list[Member]:
        if not self.tested:
            return largest_first(self.members)
        return [*self.roster.testers, *largest_first(filter(self.serves, self.roster.clients))]

    def serves(self, client: Member) -> bool:
        """Tell whether that client ends with a model."""
        return client.train > 0 or self.has_common_model_for(client)

    def has_common_model_for(self, client: Member) -> bool:
        """Tell whether the global tensors are a whole model, for a client that cannot adapt it."""
        genotype = self.genotype_of(client.index)
        is_trained = any(self.genotype_of(member.index) == genotype for member in self.members)
        return (is_trained or genotype in self.previous.heads) and self.shares_all(client)

    def shares_all(self, client: Member) -> bool:
        """Tell whether no tensor of that client's network stays where it is trained."""
        keeps_local = self.blueprints[client.index].training.keep_local or self.learner.always_local
        return self.learner.has_global_model and not keeps_local

    def genotype_of(self, index: int) -> Any:
        return self.previous.genotypes[self._client_for(index)]

    def part(self, index: int) -> Part:
        blueprint, genotype = self.blueprints[self._client_for(index)], self.genotype_of(index)
        if (key := blueprint.key) not in self._parts:
            mark = self.marks.get(genotype, "")
            self._parts[key] = Part(blueprint, self.previous, genotype, mark, self.networks_apart)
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
        training = [client for client in sampled if draws[client.index] >= self.dropout]
        dropped = [client for client in sampled if draws[client.index] < self.dropout]
        channel.down += sum(self.training(client, state).message.nbytes for client in dropped)

        # Sites would tell from a masked sum who is in it, so a private round asks them all.
        asks_all = channel.secure and self.server.hides_senders
        asked = largest_first(self.members) if asks_all else training
        in_training = {client.index for client in training}
        terms = (
            Term(
                self.training(client, state, sampled=client.index in in_training),
                self.part(client.index).on_server,
            )
            for client in asked
        )
        parts = self.parts(self.members if self.server.hides_senders else training)
        aggregation = Aggregation(self.server, self.rule, self.learner, parts, len(self.members))
        total = add_up(channel, "update", aggregation.layout(before.shared), terms)
        shared, rule_state = aggregation.after(before, total, of_changes=channel.secure)

        updates: dict[int, Update] = total.answers
        kept = {site: update.personal for site, update in updates.items() if update.personal}
        row: Row = {"clients": sum(client.id not in channel.absent for client in training)}
        if self.dropout:
            row["dropped"] = len(dropped)
        row |= self._columns(shared, updates)
        return Snapshot(round, shared, {**before.personal, **kept}, rule_state), row

    def training(self, client: Member, state: State, sampled: bool = True) -> Request:
        """Make the request that has that client train in the round after `state`."""
        before, selected = state.latest, state.selected.snapshot.personal if state.selected else {}
        task = self.train_task(
            client,
            before,
            round=before.round + 1,
            selected=selected.get(client.index),
            clipping=self.server.clipping,
            sampled=sampled,
        )
        part = self.part(client.index)
        read = partial(self._addend, client, before.shared)
        return Request(task, self.payload(client, before), read, part.max_bytes)

    def scoring(self, client: Member, snapshot: Snapshot, **changes: Any) -> Request:
        """Make the request that scores that snapshot. `changes` are fields of `Score`."""
        images = "held out" if self.tested else "val"
        if client.index in self.unseen and not self.personalized:
            images = "all"  # the global model has met none of them
        fields = {
            "round": snapshot.round,
            "images": images,
            "stores": self.stores and client.index < len(self.roster.clients),
            "personalize": self.personalized,
            "keep_better": self.keep_better,
        }
        fields |= changes
        if not client.train:
            fields.update(personalize=False, keep_better=None)
        task = self.score_task(client, snapshot, **fields)
        return Request(task, self.payload(client, snapshot))

    def scoring_again(self, client: Member, snapshot: Snapshot, before: Row) -> Request:
        """Make the request that stores the model behind those scores, whichever rule chose it."""
        if not self.serves(client):
            raise FedNASError(f"Client {client.id!r} has only test images, and got no model.")
        if before.get("own_norms"):
            return self.scoring(client, snapshot)
        personalize = self.personalized and not before.get("kept_global")
        return self.scoring(client, snapshot, personalize=personalize, keep_better=None)

    def train_task(self, client: Member, snapshot: Snapshot, **fields: Any) -> Train:
        return Train(**self.task_fields(client, snapshot) | fields)

    def score_task(self, client: Member, snapshot: Snapshot, **fields: Any) -> Score:
        return Score(**self.task_fields(client, snapshot) | fields)

    def task_fields(self, client: Member, snapshot: Snapshot) -> dict[str, Any]:
        """Give the fields that any task of that client has."""
        return {
            "site": client.index,
            "stage": self.folder,
            "blueprint": self.part(client.index).blueprint,
            "personal": snapshot.personal.get(client.index),
            "site_start": self.previous.site_starts.get(client.index),
        }

    def payload(self, client: Member, snapshot: Snapshot) -> bytes:
        """Pack what that client is sent. Clients of one network share the same bytes."""
        part = self.part(client.index)
        with_start = part.needs_start and client.index not in snapshot.personal
        self._payloads = [entry for entry in self._payloads if entry[0] is snapshot]
        for _, its_part, had_start, payload in self._payloads:
            if (its_part, had_start) == (part, with_start):
                return payload
        arrays = part.arrays(snapshot.shared, with_start) | self.more_arrays(client, snapshot)
        self._payloads.insert(0, (snapshot, part, with_start, payload := packed(arrays)))
        del self._payloads[KEPT_PAYLOADS:]
        return payload

    def more_arrays(self, client: Member, snapshot: Snapshot) -> dict[str, Any]:
        """Give what a subclass's tasks need beside the tensors, alike for a network's clients."""
        return {}

    def scores(self, state: State, channel: Channel) -> dict[str, Any] | None:
        selected = state.selected.snapshot.round if state.selected else None
        requests = (self.scoring(x, state.latest, selected=selected) for x in self.scored_clients)
        return self.pooled(evaluate.evaluate(channel, requests, self.unseen), self.tested)

    def pooled(self, evaluation: evaluate.Evaluation, tested: bool) -> dict[str, Any] | None:
        """Pool the answers. Without any, a simulation has no scores; real sites may yet return."""
        splits = evaluate.SPLITS if tested else ("val",)
        if self.roster.simulated and not evaluate.has_answers(evaluation, self.unseen, splits):
            return None
        if not tested:
            return evaluate.validation_scores(evaluation, self.unseen)
        return evaluate.all_scores(evaluation, self.roster.clients, self.unseen, self.personalized)

    def with_late_scores(self, state: State, channel: Channel) -> State:
        """Ask the sites that missed the selected round's scoring again. The selection stands."""
        if not (self.tested and state.selected and _lacks_sites(state)):
            return state
        snapshot, stored = state.selected.snapshot, state.selected.scores.get(coverage.ANSWERS)
        earlier = evaluate.Evaluation([], {})
        if stored:
            earlier = evaluate.Evaluation.from_json(stored, self.roster)
        answered = {site.member.index for site in earlier.sites}
        requests = (
            self.scoring(client, snapshot)
            for client in self.scored_clients
            if client.index not in answered
        )
        # Without masks, so sites send their figures alone. The sum of small classes has been
        # opened, and a second one with the late sites would give theirs away.
        late = evaluate.evaluate(replace(channel, answerer_log=None), requests, self.unseen)
        scores = self.pooled(earlier.with_late(late), tested=True)
        return replace(state, selected=Selection(snapshot, scores)) if scores else state

    def as_model(self, shared: Tensors) -> Tensors | None:
        """Give the global tensors, with the start's for those that stay local. None if α does."""
        sharing = self.learner.sharing
        if not sharing.local or shared.layout != sharing.first_global().layout:
            return shared
        return None if any(map(is_architecture, sharing.local)) else sharing.initial.updated(shared)

    def completed(self, snapshot: Snapshot, channel: Channel) -> Snapshot:
        """Add whatever a subclass works out for each round's model."""
        return snapshot

    def common_model_holders(self, snapshot: Snapshot) -> list[Member]:
        """List the sites that store the common model, where the checkpoints cannot hold it."""
        return []

    def is_stuck(self, history: Sequence[Row]) -> bool:
        """Tell whether every client has failed, or every sampled client for several rounds."""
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
        return self.costs[self._client_for(index)] if self.costs else self.part(index).cost

    def findings(self, state: State) -> dict[str, Any]:
        is_one = len(set(self.previous.genotypes)) == 1
        return {"genotype": self.blueprints[0].network.genotype if is_one else None}

    def hand_over(self, state: State) -> StageResult:
        return self.previous

    def loads(self) -> Iterator[Load | Passes]:
        state, rate = self.initial_state(), self.tasks_per_round / len(self.members)
        scorings = max(1, math.ceil(self.rounds / self.eval_every)) if self.eval_every else 0
        timed, groups = self.parts(self.members)[:TIMED_NETWORKS], defaultdict(list)
        for client in self.scored_clients:  # a few networks stand for all
            part = self.part(client.index)
            groups[part if part in timed else timed[0]].append(client)
        for part, scored in groups.items():
            trained = [each for each in scored if each.train and each.index not in self.unseen]
            owner = next(each for each in trained if self.part(each.index) is part)
            yield Load(self.training(owner, state), trained, self.rounds * rate)
            yield Load(self.scoring(owner, state.latest, stores=False), scored, scorings)

    def _client_for(self, index: int) -> int:
        """The dataset's own test set meets the one network that all clients have."""
        return index if index < len(self.blueprints) else 0

    def _addend(self, client: Member, shared: Tensors, _: Update, arrays: Arrays) -> Addend:
        """Read an update that came in the clear."""
        part, clipping = self.part(client.index), self.server.clipping
        trained = part.trained(arrays, shared, self.learner)
        if clipping:  # here, as no site's own word for it can be checked
            change = clipping.clipped_change(part.received(shared), trained)
            return Addend.of(part.on_the_server(change), client.train)
        images = images_by_tensor(self.learner, trained.layout, client.counts[0])
        weights = update_weights(self.learner, trained.layout, images)
        return Addend.of(part.on_the_server(trained), images, weights)

    def _columns(self, shared: Tensors, updates: dict[int, Update]) -> Row:
        """The loss, what the learner says of the global model, and what its clients have logged."""
        images = {site: self.roster.clients[site].train for site in updates}
        losses = [(x.loss, images[site]) for site, x in updates.items() if x.loss is not None]
        row: Row = {"train_loss": _mean(losses)}
        if (model := self.as_model(shared)) is not None:
            row |= hooks.numbers(self.learner.describe_shared, self.learner.describe_shared(model))
        logged, taken = defaultdict(list), COLUMNS | {*self.score_columns} | row.keys()
        for site, update in updates.items():
            for name, value in update.logged.items():
                logged[f"logged/{name}" if name in taken else name].append((value, images[site]))
        return row | {name: _mean(pairs) for name, pairs in logged.items()}


def _lacks_sites(state: State) -> bool:
    assert state.selected is not None
    scores = state.selected.scores
    if coverage.VALIDATION in scores:
        return coverage.UNSCORED in scores
    # The third release noted that only in the round's row.
    rows = (row for row in state.history if row["round"] == state.selected.snapshot.round)
    return any(coverage.UNSCORED in row for row in rows)


def _mean(pairs: list[tuple[float, int]]) -> float | None:
    """Weighted by images, and exact, so that no site's huge figure overflows the sum."""
    total = sum(Fraction(value) * images for value, images in pairs)
    return float(total / sum(images for _, images in pairs)) if pairs else None
