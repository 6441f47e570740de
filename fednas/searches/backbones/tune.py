"""The stage that fine-tunes the networks that won the backbone search, and tests them once.

It is ordinary federated training, except that each round ends by solving the linear heads again by
ridge regression. Most of the harm of fine-tuning is a head that no longer suits the features.

A `Snapshot` is the global model after one round, and round 0 is the frozen pretrained network. A
`State` adds the stage's history, and a `Channel` sends tasks to the sites. A genotype (`Choices`)
names one network.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch

from fednas.federation import coverage, evaluate
from fednas.federation.channel import Channel, Request
from fednas.federation.federated import Federated
from fednas.federation.roster import Member, largest_first
from fednas.federation.stage import HEADLINE_SCORES, Passes
from fednas.federation.state import MACS, SCORING_TRAFFIC, Row, Selection, Snapshot, State
from fednas.federation.sums import add_up, vector_term
from fednas.federation.total import Term
from fednas.heads.at_site import HEAD, POOLED_LOSSES
from fednas.heads.solver import HeadSolver
from fednas.models.size import WITH_GRADIENTS
from fednas.searches.backbones.candidates import Findings
from fednas.searches.backbones.solve import SolvedHeads, head_arrays
from fednas.searches.backbones.tune_at_site import (
    FIRST,
    GAINS,
    CompareTuning,
    ScoreBackbone,
    TrainBackbone,
)
from fednas.searches.setup import network_name
from fednas.site.messages import packed, unpacked
from fednas.site.metrics import ENOUGH_EVIDENCE
from fednas.spaces.choices import Choices
from fednas.tensors import Layout, Tensors

EVIDENCE = "tuning_evidence"  # of a gain over the frozen network, in standard errors
PROMISING = 1.0  # standard errors of a gain that are worth another round
ROUNDING = 1e-3  # of a sum of hits


@dataclass(kw_only=True)
class Tuning(Federated):
    """Federated fine-tuning of the winners, whose heads are solved and never trained."""

    score_columns: ClassVar[tuple[str, ...]] = (EVIDENCE, *HEADLINE_SCORES)
    heads_at_sites: ClassVar[bool] = True

    previous: Findings
    heads: SolvedHeads
    first_stage: str  # that solved the heads before any tuning
    trained: Sequence[Member]  # the clients whose networks are tuned
    on_evidence: bool  # whether training goes on, and is kept, only while it gains

    @cached_property
    def members(self) -> list[Member]:
        """The clients whose networks are tuned, or all training clients if no network is."""
        return list(self.trained or self.heads.candidates.members)

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        """Train for one round and solve the heads. Return the new snapshot and its metrics."""
        state = replace(state, latest=self.completed(state.latest, channel))
        snapshot, row = super().round(state, channel)
        return self.completed(snapshot, channel), row

    def completed(self, snapshot: Snapshot, channel: Channel) -> Snapshot:
        """Return a snapshot with its heads, solving them first if it is tuned and lacks them."""
        if snapshot.round == 0 or snapshot.solved is not None:
            return snapshot
        solvers = {}
        for genotype, owner in self._tuned_networks.items():
            part = self.part(owner.index)
            solver = self._solver(genotype, snapshot)
            if part.on_client.names:  # or its weights stay at their site, which solves alone
                weights = part.arrays(snapshot.shared, with_start=False)
                solvers[genotype] = replace(solver, blueprint=part.blueprint, weights=weights)
            sites = self.heads.running_sites(genotype, solver)
            channel.macs += int(solver.passes(sites).images) * solver.macs
        return replace(snapshot, solved=self.heads.solve(channel, solvers))

    def has_common_model_for(self, client: Member) -> bool:
        """Tell whether a common head was solved for this client's network."""
        return HEAD in self.more_arrays(client, Snapshot(0, self.previous.first_heads))

    def score_request(self, client: Member, snapshot: Snapshot, **changes: Any) -> Request:
        """Make the request that a client score a snapshot. `changes` sets fields of its task."""
        if client.train:
            return super().score_request(client, snapshot, **changes)
        # It has only test images, and gets the common model. Where the tuning of its network
        # stays at another site, that is the frozen one.
        changes["round"] = snapshot.round
        if not (self.shares_all(client) and HEAD in self.more_arrays(client, snapshot)):
            snapshot = replace(snapshot, round=0)
        request = super().score_request(client, snapshot, **changes)
        arrays = unpacked(request.payload)
        if POOLED_LOSSES in arrays:  # of the common head alone
            arrays[POOLED_LOSSES] = arrays[POOLED_LOSSES][:, :1]
        return request._replace(payload=packed(arrays))

    def train_task(self, client: Member, snapshot: Snapshot, **fields: Any) -> TrainBackbone:
        """Make the task that a client fine-tune a snapshot. `fields` sets further task fields."""
        return TrainBackbone(**self.task_fields(client, snapshot) | fields)

    def score_task(self, client: Member, snapshot: Snapshot, **fields: Any) -> ScoreBackbone:
        """Make the task that a client score a snapshot. `fields` sets further task fields."""
        holders = self.common_model_holders(snapshot) if fields["images"] != "val" else []
        fields["stores_common"] = any(holder.index == client.index for holder in holders)
        return ScoreBackbone(**self.task_fields(client, snapshot) | fields)

    def task_fields(self, client: Member, snapshot: Snapshot) -> dict[str, Any]:
        """Return the fields of any task for this client, with how it gets its head."""
        genotype = self.genotype_of(client.index)
        return super().task_fields(client, snapshot) | {
            "head": self.heads.spec(client, self._solver(genotype, snapshot)),
            "tuned": self._is_tuned(genotype, snapshot),
        }

    def more_arrays(self, client: Member, snapshot: Snapshot) -> dict[str, Any]:
        """Return the arrays sent beside the weights: the common head, and pooled losses."""
        genotype = self.genotype_of(client.index)
        solved = self.previous.first_heads
        if self._is_tuned(genotype, snapshot):
            solved = snapshot.solved or Tensors.of({})
        return head_arrays(solved, network_name(genotype))

    def common_model_holders(self, snapshot: Snapshot) -> list[Member]:
        """List the sites that store the common model, which the coordinator cannot read."""
        clients = self.roster.clients
        if self.roster.simulated:  # one copy serves, and only one network makes a global model
            clients = clients[:1] if len(set(self.previous.genotypes)) == 1 else ()
        elif not self.personalized:  # the common model is each site's own
            clients = ()
        return [client for client in clients if HEAD in self.more_arrays(client, snapshot)]

    def scores(self, state: State, channel: Channel) -> dict[str, Any] | None:
        """Score the latest round on validation images, with the evidence that tuning has helped."""
        if not self.rounds:  # there is nothing to choose, and `concluded` validates too
            return None
        snapshot = self.completed(state.latest, channel)
        clients = largest_first(self.members)
        scores = None
        if self.personalized or HEAD in self.more_arrays(clients[0], snapshot):
            requests = (
                self.score_request(client, snapshot, images="val", stores=False)
                for client in clients
            )
            scores = self.pooled(evaluate.evaluate(channel, requests, self.unseen), tested=False)
        if scores is None:
            return {EVIDENCE: 0.0} if self.on_evidence and channel.left_out else None
        return scores | {EVIDENCE: self._evidence(snapshot, channel) if snapshot.round else 0.0}

    def ended_by(self, state: State) -> str | None:
        """Return why the stage is over, or None. It also ends once the evidence stops growing."""
        rows = state.history[self.eval_every - 1 :: self.eval_every]
        evidence = [row[EVIDENCE] for row in rows if row["round"] and EVIDENCE in row]
        stalled = bool(evidence) and evidence[-1] <= max([PROMISING, *evidence[:-1]])
        reason = super().ended_by(state)
        if not reason and self.on_evidence and stalled:
            return "no further gain"
        return reason

    def is_stuck(self, history: Sequence[Row]) -> bool:
        """Tell whether training has diverged. Never under tuning=auto, which can fall back."""
        return not self.on_evidence and super().is_stuck(history)

    def concluded(self, state: State, channel: Channel) -> State:
        """Test the final model, and return the state with it selected.

        That is the round that validation prefers. Under tuning=auto it is the frozen networks,
        unless the evidence for that round is clear.
        """
        best = state.selected
        if best and self.on_evidence and best.scores[EVIDENCE] < ENOUGH_EVIDENCE:
            best = None
        snapshot = self.completed(best.snapshot, channel) if best else self.initial_state().latest
        scores = super().scores(State(snapshot), channel)
        row = dict(state.history[-1])
        macs = sum(
            client.sizes[2] * (self.cost(client.index).macs or 0) for client in self.scored_clients
        )
        spent = zip((*SCORING_TRAFFIC, MACS), (channel.up, channel.down, macs), strict=True)
        for name, amount in spent:
            row[name] = row.get(name, 0) + amount
        unscored = scores.get(coverage.UNSCORED) if scores else channel.absent + channel.left_out
        if unscored:
            row[coverage.UNSCORED] = unscored
        if scores and not self.rounds:
            validation = [name for name in self.score_columns if name.startswith("val_")]
            row |= coverage.columns(scores, validation)
        selected = Selection(snapshot, scores) if scores else None
        return replace(state, selected=selected, history=(*state.history[:-1], row))

    def findings(self, state: State) -> dict[str, Any]:
        """Return this stage's fields of results.json, with the kind of tuning that was kept."""
        is_tuned = state.selected and state.selected.snapshot.round
        kept = self.blueprints[self.members[0].index].training.tuning if is_tuned else "head"
        return super().findings(state) | {"tuning_kept": kept}

    def loads(self) -> Iterator[Passes]:
        """List the work of testing, training and solving heads, for the forecast of the time."""
        first = Snapshot(0, self.previous.first_heads)
        for client in self.scored_clients:
            solver = self._solver(self.genotype_of(client.index), first)
            yield Passes(solver.blueprint, client.sizes[2])
            if self.personalized:  # once for the pooled losses, and once for the test
                yield solver.own_head_work(client).times(2)
        # A trial that shows no gain ends after one round.
        rounds = min(self.rounds, self.eval_every) if self.on_evidence else self.rounds
        for client in self.trained:
            blueprint = self.blueprints[client.index]
            images = WITH_GRADIENTS * blueprint.training.local_epochs * client.train
            sent = 2 * self.part(client.index).on_client.nbytes
            visits = rounds * self.tasks_per_round / len(self.trained)
            yield Passes(blueprint, images, sent).times(visits)
        for genotype in self._tuned_networks:
            solver = self._solver(genotype, first)
            yield solver.passes(self.heads.running_sites(genotype, solver)).times(rounds)

    @cached_property
    def _tuned_networks(self) -> dict[Choices, Member]:
        """The networks that are fine-tuned, each with one client that trains it."""
        return {self.genotype_of(client.index): client for client in self.trained}

    def _is_tuned(self, genotype: Choices, snapshot: Snapshot) -> bool:
        """Tell whether a network's weights in this snapshot differ from the pretrained ones."""
        return snapshot.round > 0 and genotype in self._tuned_networks

    def _solver(self, genotype: Choices, snapshot: Snapshot) -> HeadSolver:
        """Make the solver of a network's head, for this snapshot's tuned or frozen weights."""
        if self._is_tuned(genotype, snapshot):
            return self.heads.solver(genotype, self.folder, snapshot.round)
        return self.heads.solver(genotype, self.first_stage, 1)

    def _evidence(self, snapshot: Snapshot, channel: Channel) -> float:
        """Measure how clearly a tuned snapshot beats the frozen networks, in standard errors.

        It is a paired test of the Brier scores on all clients' validation images.
        """
        clients = [client for client in largest_first(self.members) if client.sizes[1]]
        layout = Layout.of_shapes({GAINS: (3,)}, torch.float64)
        frozen = replace(snapshot, round=0)

        def term(client: Member) -> Term:
            """Ask a client for its part of the sum: the gains, their squares and the extra hits."""
            first = self.more_arrays(client, frozen)
            arrays = unpacked(self.payload(client, snapshot))
            arrays |= {FIRST + name: values for name, values in first.items()}
            task = CompareTuning(
                **self.task_fields(client, snapshot),
                round=snapshot.round,
                first_head=self.task_fields(client, frozen)["head"],
            )
            return vector_term(task, packed(arrays), layout, limit=4 * client.sizes[1] ** 2)

        total = add_up(channel, GAINS, layout, map(term, clients), in_clear=len(clients) == 1)
        brier_gain, squares, extra_hits = total.sum_of(GAINS).tolist()
        # A surer network has a lower Brier score too, so it must not get fewer images right.
        if squares <= ROUNDING**2 or extra_hits < -ROUNDING:
            return 0.0
        return brier_gain / math.sqrt(squares)
