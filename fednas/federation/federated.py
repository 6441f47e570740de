"""The stage of federated training: sampled clients train the global model, and it is averaged.

A stage is one phase of a run. Its `State` holds the progress so far, and a `Snapshot` the models
after one round: the global (`shared`) tensors, and references to the personal tensors that clients
keep. Clients are reached through a `Channel`, by a `Request` each, and are described by a `Member`.

Clients may train different networks. A genotype is a network's architecture, a blueprint describes
how to build it and its learner (the training method), and a `Part` is its share of the global
tensors. Unseen clients are held out of training, and scored apart.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

from fednas.errors import FedNASError
from fednas.federation import coverage, evaluate, pooling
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

MAX_FAILED_ROUNDS = 3  # in a row without one usable update, before a sampled run gives up
TIMED_NETWORKS = 3  # that the time estimate measures. The first stands for any others
CACHED_PAYLOADS = 4
# The columns of metrics.csv that a learner's logged values must not overwrite.
RESERVED_COLUMNS = {
    *("phase", "round", "clients", "left_out", "dropped", "absent", "unscored"),
    *("bytes_up", "bytes_down", *SCORING_TRAFFIC, SECONDS, CPU_SECONDS, MACS),
    *HEADLINE_SCORES,
    *(coverage.PARTIAL_PREFIX + name for name in HEADLINE_SCORES),
}


class _CachedPayload(NamedTuple):
    """The serialized tensors that all clients of one network are sent for one snapshot."""

    snapshot: Snapshot
    part: Part
    with_start: bool  # whether it includes the weights that the stage inherits
    payload: bytes


@dataclass(kw_only=True)
class Federated(Stage):
    """A stage whose rounds are federated training.

    Attributes:
        roster: What the coordinator knows of the sites.
        blueprints: Each client's network and learner, by the client's index.
        server: Samples the clients and averages their updates, plainly or privately.
        rule: The server optimizer.
        marks: By genotype, a suffix that keeps that network's head and BatchNorm statistics apart
            from other networks' on the server.
        networks_apart: Whether networks with different marks share no tensor at all.
        costs: The size of each client's network, where it has been measured already.
        unseen: The indices of the clients that never train, and are scored apart.
        dropout: The probability that a sampled client drops out of a round.
        personalized: Whether each client adapts the model before it is scored.
        tested: Whether test images are scored. False if a later stage makes the final model.
        keep_better: The validation measure by which a client may keep the global model instead of
            its adapted one. With None it never does.
        stores: Whether sites store the models that they score.
    """

    heads_at_sites: ClassVar[bool] = False  # whether the global tensors lack the model's head

    roster: Roster
    blueprints: Sequence[Blueprint]
    server: Server
    rule: ServerRule = FEDAVG
    marks: dict[Any, str] = field(default_factory=dict)
    networks_apart: bool = False
    costs: Sequence[Cost] = ()
    unseen: frozenset[int] = frozenset()
    dropout: float = 0.0
    personalized: bool = False
    tested: bool = True
    keep_better: Criterion | None = None
    stores: bool = False
    _parts: dict[str, Part] = field(default_factory=dict, init=False, repr=False)
    _payloads: list[_CachedPayload] = field(default_factory=list, init=False, repr=False)

    @cached_property
    def learner(self) -> Learner:
        """The server's own instance of the training method, on the CPU."""
        return self.blueprints[0].build(own_file=self.previous.own_file)

    @cached_property
    def members(self) -> list[Member]:
        """The clients that train."""
        return self.roster.training_clients(self.unseen)

    @cached_property
    def scored_clients(self) -> list[Member]:
        """The sites that score the model, with the dataset's own test set if the stage tests."""
        if not self.tested:
            return largest_first(self.members)
        return [*self.roster.testers, *largest_first(filter(self.serves, self.roster.clients))]

    def serves(self, client: Member) -> bool:
        """Tell whether the client ends with a model, which one without training images may not."""
        return client.train > 0 or self.has_common_model_for(client)

    def has_common_model_for(self, client: Member) -> bool:
        """Tell whether the global tensors are a whole, trained model of the client's network.

        A client without training images needs that, as it cannot adapt or complete a model.
        """
        genotype = self.genotype_of(client.index)
        is_trained = any(self.genotype_of(member.index) == genotype for member in self.members)
        return (is_trained or genotype in self.previous.heads) and self.shares_all(client)

    def shares_all(self, client: Member) -> bool:
        """Tell whether every tensor of the client's network is global, with none kept local."""
        keeps_local = self.blueprints[client.index].training.keep_local or self.learner.always_local
        return self.learner.has_global_model and not keeps_local

    def genotype_of(self, index: int) -> Any:
        """Return the architecture of the site with that index, or None for a fixed network."""
        return self.previous.genotypes[self._client_index(index)]

    def part(self, index: int) -> Part:
        """Return the `Part` of the site with that index. Sites with the same network share one."""
        blueprint = self.blueprints[self._client_index(index)]
        key = blueprint.key
        if key not in self._parts:
            genotype = self.genotype_of(index)
            mark = self.marks.get(genotype, "")
            self._parts[key] = Part(blueprint, self.previous, genotype, mark, self.networks_apart)
        return self._parts[key]

    def parts(self, clients: Sequence[Member]) -> list[Part]:
        """List the distinct `Part`s of those clients' networks."""
        return list(dict.fromkeys(self.part(client.index) for client in clients))

    def initial_state(self) -> State:
        """Return the state of round 0, whose global tensors are the union of all networks'."""
        by_network = [part.first_global() for part in self.parts(self.roster.clients)]
        return State(Snapshot(0, Tensors.union(by_network)))

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        """Run the round after `state`: sample clients, have them train, and aggregate.

        Returns:
            The models after the round, and its columns of metrics.csv.
        """
        before, round = state.latest, state.round + 1
        trainers, dropped = self._sample(round)
        # A client that drops out has downloaded the model all the same.
        channel.down += sum(self.training(client, state).message.nbytes for client in dropped)

        # Sites would tell from a masked sum who is in it, so a private round asks them all.
        asks_all = channel.secure and self.server.hides_senders
        asked = largest_first(self.members) if asks_all else trainers
        trainer_indices = {client.index for client in trainers}
        terms = (
            Term(
                self.training(client, state, sampled=client.index in trainer_indices),
                self.part(client.index).on_server,
            )
            for client in asked
        )
        parts = self.parts(self.members if self.server.hides_senders else trainers)
        aggregation = Aggregation(self.server, self.rule, self.learner, parts, len(self.members))
        total = add_up(channel, "update", aggregation.layout(before.shared), terms)
        shared, rule_state = aggregation.apply(before, total, of_changes=channel.secure)

        updates: dict[int, Update] = total.answers
        personal = {site: update.personal for site, update in updates.items() if update.personal}
        row: Row = {"clients": sum(client.id not in channel.absent for client in trainers)}
        if self.dropout:
            row["dropped"] = len(dropped)
        row |= self._training_columns(shared, updates)
        return Snapshot(round, shared, {**before.personal, **personal}, rule_state), row

    def training(self, client: Member, state: State, sampled: bool = True) -> Request:
        """Make the request that has a client train in the round after `state`.

        Args:
            sampled: If False, the client trains nothing and adds masked zeros to the sum.
        """
        before = state.latest
        selected_personal = state.selected.snapshot.personal if state.selected else {}
        task = self.train_task(
            client,
            before,
            round=before.round + 1,
            selected=selected_personal.get(client.index),
            clipping=self.server.clipping,
            sampled=sampled,
        )
        read = partial(self._read_update, client, before.shared)
        return Request(task, self.payload(client, before), read, self.part(client.index).max_bytes)

    def score_request(self, client: Member, snapshot: Snapshot, **changes: Any) -> Request:
        """Make the request that has a client score the models of `snapshot` on its images.

        Args:
            changes: Fields of the `Score` task, in place of this stage's defaults.
        """
        images = "held out" if self.tested else "val"
        if client.index in self.unseen and not self.personalized:
            images = "all"  # the global model was trained on none of them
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

    def rescore_request(self, client: Member, snapshot: Snapshot, client_results: Row) -> Request:
        """Make the request that has a client rebuild and store the model that it scored earlier.

        Args:
            client: The client whose model is missing.
            snapshot: The selected round's models.
            client_results: The client's entry in results.json. It says whether the client kept the
                global model or its adapted one, so that the same model is stored.
        """
        if not self.serves(client):
            raise FedNASError(f"Client {client.id!r} has only test images, and got no model.")
        if client_results.get("own_norms"):  # today's `keep_better` chose, and will choose alike
            return self.score_request(client, snapshot)
        personalize = self.personalized and not client_results.get("kept_global")
        return self.score_request(client, snapshot, personalize=personalize, keep_better=None)

    def train_task(self, client: Member, snapshot: Snapshot, **fields: Any) -> Train:
        """Make a client's task to train from `snapshot`. `fields` are further fields of `Train`."""
        return Train(**self.task_fields(client, snapshot) | fields)

    def score_task(self, client: Member, snapshot: Snapshot, **fields: Any) -> Score:
        """Make a client's task to score `snapshot`. `fields` are further fields of `Score`."""
        return Score(**self.task_fields(client, snapshot) | fields)

    def task_fields(self, client: Member, snapshot: Snapshot) -> dict[str, Any]:
        """Return the fields that a client's training and scoring tasks for `snapshot` both have."""
        return {
            "site": client.index,
            "stage": self.folder,
            "blueprint": self.part(client.index).blueprint,
            "personal": snapshot.personal.get(client.index),
            "site_start": self.previous.site_starts.get(client.index),
        }

    def payload(self, client: Member, snapshot: Snapshot) -> bytes:
        """Serialize the tensors of `snapshot` that a client is sent with a task.

        The latest payloads are cached, so clients of one network share the same bytes.
        """
        part = self.part(client.index)
        with_start = part.needs_start and client.index not in snapshot.personal
        self._payloads = [cached for cached in self._payloads if cached.snapshot is snapshot]
        for cached in self._payloads:
            if cached.part is part and cached.with_start == with_start:
                return cached.payload
        arrays = part.arrays(snapshot.shared, with_start) | self.more_arrays(client, snapshot)
        payload = packed(arrays)
        self._payloads.insert(0, _CachedPayload(snapshot, part, with_start, payload))
        del self._payloads[CACHED_PAYLOADS:]
        return payload

    def more_arrays(self, client: Member, snapshot: Snapshot) -> dict[str, Any]:
        """Return further arrays, by name, to send to a client with the tensors of `snapshot`.

        This is a hook for subclasses. All clients of one network must get the same arrays.
        """
        return {}

    def scores(self, state: State, channel: Channel) -> dict[str, Any] | None:
        """Have the sites score the latest model, and return the pooled scores by name, or None."""
        selected_round = state.selected.snapshot.round if state.selected else None
        requests = (
            self.score_request(client, state.latest, selected=selected_round)
            for client in self.scored_clients
        )
        return self.pooled(evaluate.evaluate(channel, requests, self.unseen), self.tested)

    def pooled(self, evaluation: evaluate.CollectedScores, tested: bool) -> dict[str, Any] | None:
        """Pool the sites' scores into the run's, by name.

        Args:
            evaluation: Each site's scores of one model.
            tested: Whether they include test images, and not only validation images.

        Returns:
            None for a simulation in which nobody answered. Real sites may yet come back, so for
            them the scores name who is missing instead.
        """
        splits = evaluate.SPLITS if tested else ("val",)
        if self.roster.simulated and not pooling.has_answers(evaluation, self.unseen, splits):
            return None
        if not tested:
            return pooling.validation_scores(evaluation, self.unseen)
        return pooling.all_scores(evaluation, self.roster.clients, self.unseen, self.personalized)

    def with_late_scores(self, state: State, channel: Channel) -> State:
        """Ask the sites that missed the selected round's scoring again, and add their scores.

        The same round stays selected. If no site is missing, `state` itself is returned.
        """
        if not (self.tested and state.selected and _selected_round_lacks_sites(state)):
            return state
        snapshot = state.selected.snapshot
        stored_answers = state.selected.scores.get(coverage.ANSWERS)
        earlier = evaluate.CollectedScores([], {})
        if stored_answers:
            earlier = evaluate.CollectedScores.from_json(stored_answers, self.roster)
        answered = {site.member.index for site in earlier.sites}
        requests = (
            self.score_request(client, snapshot)
            for client in self.scored_clients
            if client.index not in answered
        )
        # Without masks, so sites send their figures alone. The masked sum of small classes' recalls
        # has been revealed, and a second one with the late sites would give theirs away.
        late = evaluate.evaluate(replace(channel, answerer_log=None), requests, self.unseen)
        scores = self.pooled(earlier.with_late(late), tested=True)
        return replace(state, selected=Selection(snapshot, scores)) if scores else state

    def as_model(self, shared: Tensors) -> Tensors | None:
        """Complete the global tensors (`shared`) with initial values for those kept local.

        Returns:
            None if the architecture parameters α are kept local, as there is then no global model.
        """
        sharing = self.learner.sharing
        if not sharing.local or shared.layout != sharing.first_global().layout:
            return shared
        if any(map(is_architecture, sharing.local)):
            return None
        return sharing.initial.updated(shared)

    def completed(self, snapshot: Snapshot, channel: Channel) -> Snapshot:
        """Return the snapshot with anything that a subclass computes for it, such as heads."""
        return snapshot

    def common_model_holders(self, snapshot: Snapshot) -> list[Member]:
        """List the clients that must store the global model of `snapshot` in their own folder.

        None must here. A subclass lists them if its checkpoints cannot hold the whole model.
        """
        return []

    def is_stuck(self, history: Sequence[Row]) -> bool:
        """Tell from the rounds' metrics so far whether training should give up as diverged.

        It should if every client's update was rejected in the last round, or every sampled
        client's in several rounds in a row, or in all rounds of a stage that has ended.
        """
        if len(history[-1]["left_out"]) == len(self.members):
            return True
        attempts = [row for row in history if row["clients"]]
        recent = attempts[-MAX_FAILED_ROUNDS:]
        if not recent or any(len(row["left_out"]) != row["clients"] for row in recent):
            return False
        return len(recent) == MAX_FAILED_ROUNDS or len(history) == self.rounds

    def ended_by(self, state: State) -> str | None:
        """Return the reason why no round follows this state, or None if the stage goes on.

        The reason is "unanswered" if the stage ends without any client having trained or scored.
        """
        reason = super().ended_by(state)
        if not (reason and state.history):
            return reason
        untrained = state.round > 0 and not any(row["clients"] for row in state.history)
        unscored = not state.diverged and not state.selected and "unscored" in state.history[-1]
        return "unanswered" if untrained or unscored else reason

    def cost(self, index: int) -> Cost:
        """Return the parameters and multiply-accumulates of the network of the site `index`."""
        return self.costs[self._client_index(index)] if self.costs else self.part(index).cost

    def findings(self, state: State) -> dict[str, Any]:
        """Return this stage's fields of results.json: the genotype, if all clients share one."""
        has_one_genotype = len(set(self.previous.genotypes)) == 1
        return {"genotype": self.blueprints[0].network.genotype if has_one_genotype else None}

    def hand_over(self, state: State) -> StageResult:
        """Pass the earlier stages' result on to the next stage. Training decides nothing new."""
        return self.previous

    def loads(self) -> Iterator[Load | Passes]:
        """List the training and scoring that the stage will ask for, to estimate its time."""
        state = self.initial_state()
        sampling_rate = self.tasks_per_round / len(self.members)
        scorings = max(1, math.ceil(self.rounds / self.eval_every)) if self.eval_every else 0
        timed_parts = self.parts(self.members)[:TIMED_NETWORKS]
        clients_by_part = defaultdict(list)
        for client in self.scored_clients:
            part = self.part(client.index)
            clients_by_part[part if part in timed_parts else timed_parts[0]].append(client)
        for part, scored in clients_by_part.items():
            trainers = [site for site in scored if site.train and site.index not in self.unseen]
            example = next(client for client in trainers if self.part(client.index) is part)
            yield Load(self.training(example, state), trainers, self.rounds * sampling_rate)
            yield Load(self.score_request(example, state.latest, stores=False), scored, scorings)

    def _client_index(self, site_index: int) -> int:
        """Return the index of the client whose network a site uses.

        That is the site itself, except that the dataset's own test set uses client 0's network,
        which all clients then have.
        """
        return site_index if site_index < len(self.blueprints) else 0

    def _sample(self, round: int) -> tuple[list[Member], list[Member]]:
        """Sample that round's clients, and return those that train and those that drop out."""
        sampled = largest_first(self.server.sample(self.members, round))
        draws = stream(self.server.seed, "dropout", round).random(len(self.roster.clients))
        trainers = [client for client in sampled if draws[client.index] >= self.dropout]
        dropped = [client for client in sampled if draws[client.index] < self.dropout]
        return trainers, dropped

    def _read_update(self, client: Member, shared: Tensors, _: Update, arrays: Arrays) -> Addend:
        """Turn a client's unmasked answer into the weighted tensors that it adds to the sum.

        Args:
            client: The client that has trained.
            shared: The global tensors that the round began with.
            _: The JSON part of the answer, which is not needed here.
            arrays: The answer's payload, which holds the trained tensors.
        """
        part = self.part(client.index)
        trained = part.read_trained(arrays, shared, self.learner)
        clipping = self.server.clipping
        if clipping:  # on the server, which could not check a site's claim to have clipped
            change = clipping.clipped_change(part.received(shared), trained)
            return Addend.of(part.with_server_names(change), client.train)
        images = images_by_tensor(self.learner, trained.layout, client.counts[0])
        weights = update_weights(self.learner, trained.layout, images)
        return Addend.of(part.with_server_names(trained), images, weights)

    def _training_columns(self, shared: Tensors, updates: dict[int, Update]) -> Row:
        """Return a round's metrics: the loss, facts about the global model, and logged values.

        Args:
            shared: The new global tensors, which the learner describes.
            updates: By client index, the loss and the values that its learner has logged. Both are
                averaged over clients by their training images.
        """
        images = {site: self.roster.clients[site].train for site in updates}
        losses = [
            (update.loss, images[site])
            for site, update in updates.items()
            if update.loss is not None
        ]
        row: Row = {"train_loss": _weighted_mean(losses)}
        model = self.as_model(shared)
        if model is not None:
            row |= hooks.as_numbers(
                self.learner.describe_shared, self.learner.describe_shared(model)
            )

        taken = RESERVED_COLUMNS | {*self.score_columns} | row.keys()
        logged = defaultdict(list)
        for site, update in updates.items():
            for name, value in update.logged.items():
                column = f"logged/{name}" if name in taken else name
                logged[column].append((value, images[site]))
        return row | {column: _weighted_mean(pairs) for column, pairs in logged.items()}


def _selected_round_lacks_sites(state: State) -> bool:
    """Tell whether any site is missing from the scores of the state's selected round."""
    assert state.selected is not None
    scores = state.selected.scores
    if coverage.VALIDATION in scores:
        return coverage.UNSCORED in scores
    # The third release noted that only in the round's row.
    rows = (row for row in state.history if row["round"] == state.selected.snapshot.round)
    return any(coverage.UNSCORED in row for row in rows)


def _weighted_mean(pairs: list[tuple[float, int]]) -> float | None:
    """Average (value, images) pairs, weighted by the images. Return None if there are none.

    The sum is of exact fractions, so that no site's huge value overflows it.
    """
    if not pairs:
        return None
    total = sum(Fraction(value) * images for value, images in pairs)
    return float(total / sum(images for _, images in pairs))
