"""The stage that fine-tunes the winners, and then tests them once.

It is ordinary federated training, except that each round ends by solving the heads again. Most of
the harm that fine-tuning does is a head that no longer suits the features.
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
from fednas.searches.backbones.candidates import Findings, network_name
from fednas.searches.backbones.solve import SolvedHeads, head_arrays
from fednas.searches.backbones.tune_at_site import (
    FIRST,
    GAINS,
    CompareTuning,
    ScoreBackbone,
    TrainBackbone,
)
from fednas.site.messages import packed, unpacked
from fednas.site.metrics import ENOUGH_EVIDENCE
from fednas.spaces.choices import Choices
from fednas.tensors import Layout, Tensors

EVIDENCE = "tuning_evidence"  # of a gain over the frozen network, in standard errors
PROMISING = 1.0  # standard errors of a gain that are worth another round
ROUNDING = 1e-3  # of a sum of hits


@dataclass(kw_only=True)
class Tuning(Federated):
    score_columns: ClassVar[tuple[str, ...]] = (EVIDENCE, *HEADLINE_SCORES)
    heads_at_sites: ClassVar[bool] = True

    previous: Findings
    heads: SolvedHeads
    first_stage: str  # that solved the heads before any tuning
    trained: Sequence[Member]  # the clients whose networks are tuned
    on_evidence: bool  # whether training goes on, and is kept, only while it gains

    @cached_property
    def members(self) -> list[Member]:
        return list(self.trained or self.heads.candidates.members)

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        state = replace(state, latest=self.completed(state.latest, channel))
        snapshot, row = super().round(state, channel)
        return self.completed(snapshot, channel), row

    def completed(self, snapshot: Snapshot, channel: Channel) -> Snapshot:
        """Solve the heads for a tuned snapshot, unless it has them."""
        if snapshot.round == 0 or snapshot.solved is not None:
            return snapshot
        solvers = {}
        for genotype, owner in self._tuned_networks.items():
            part, solver = self.part(owner.index), self._solver(genotype, snapshot)
            if part.on_client.names:  # or its weights stay at their site, which solves alone
                weights = part.arrays(snapshot.shared, with_start=False)
                solvers[genotype] = replace(solver, blueprint=part.blueprint, weights=weights)
            sites = self.heads.running_sites(genotype, solver)
            channel.macs += int(solver.passes(sites).images) * solver.macs
        return replace(snapshot, solved=self.heads.solve(channel, solvers))

    def has_common_model_for(self, client: Member) -> bool:
        return HEAD in self.more_arrays(client, Snapshot(0, self.previous.first_heads))

    def scoring(self, client: Member, snapshot: Snapshot, **changes: Any) -> Request:
        if client.train:
            return super().scoring(client, snapshot, **changes)
        # It has only test images, and gets the common model. Where the tuning of its network
        # stays at another site, that is the frozen one.
        changes["round"] = snapshot.round
        if not (self.shares_all(client) and HEAD in self.more_arrays(client, snapshot)):
            snapshot = replace(snapshot, round=0)
        request = super().scoring(client, snapshot, **changes)
        arrays = unpacked(request.payload)
        if POOLED_LOSSES in arrays:  # of the common head alone
            arrays[POOLED_LOSSES] = arrays[POOLED_LOSSES][:, :1]
        return request._replace(payload=packed(arrays))

    def train_task(self, client: Member, snapshot: Snapshot, **fields: Any) -> TrainBackbone:
        return TrainBackbone(**self.task_fields(client, snapshot) | fields)

    def score_task(self, client: Member, snapshot: Snapshot, **fields: Any) -> ScoreBackbone:
        holders = self.common_model_holders(snapshot) if fields["images"] != "val" else []
        fields["stores_common"] = any(holder.index == client.index for holder in holders)
        return ScoreBackbone(**self.task_fields(client, snapshot) | fields)

    def task_fields(self, client: Member, snapshot: Snapshot) -> dict[str, Any]:
        genotype = self.genotype_of(client.index)
        return super().task_fields(client, snapshot) | {
            "head": self.heads.spec(client, self._solver(genotype, snapshot)),
            "tuned": self._is_tuned(genotype, snapshot),
        }

    def more_arrays(self, client: Member, snapshot: Snapshot) -> dict[str, Any]:
        genotype, solved = self.genotype_of(client.index), self.previous.first_heads
        if self._is_tuned(genotype, snapshot):
            solved = snapshot.solved or Tensors.of({})
        return head_arrays(solved, network_name(genotype))

    def common_model_holders(self, snapshot: Snapshot) -> list[Member]:
        clients = self.roster.clients
        if self.roster.simulated:  # one copy serves, and only one network makes a global model
            clients = clients[:1] if len(set(self.previous.genotypes)) == 1 else ()
        elif not self.personalized:  # the common model is each site's own
            clients = ()
        return [client for client in clients if HEAD in self.more_arrays(client, snapshot)]

    def scores(self, state: State, channel: Channel) -> dict[str, Any] | None:
        """Score on validation images only, and weigh the evidence for the tuning so far."""
        if not self.rounds:  # there is nothing to choose, and `concluded` validates too
            return None
        snapshot, clients = self.completed(state.latest, channel), largest_first(self.members)
        scores = None
        if self.personalized or HEAD in self.more_arrays(clients[0], snapshot):
            requests = (self.scoring(x, snapshot, images="val", stores=False) for x in clients)
            scores = self.pooled(evaluate.evaluate(channel, requests, self.unseen), tested=False)
        if scores is None:
            return {EVIDENCE: 0.0} if self.on_evidence and channel.left_out else None
        return scores | {EVIDENCE: self._evidence(snapshot, channel) if snapshot.round else 0.0}

    def ended_by(self, state: State) -> str | None:
        rows = state.history[self.eval_every - 1 :: self.eval_every]
        evidence = [row[EVIDENCE] for row in rows if row["round"] and EVIDENCE in row]
        stalled = evidence and evidence[-1] <= max([PROMISING, *evidence[:-1]])
        reason = super().ended_by(state)
        return "no further gain" if not reason and self.on_evidence and stalled else reason

    def is_stuck(self, history: Sequence[Row]) -> bool:
        return not self.on_evidence and super().is_stuck(history)

    def concluded(self, state: State, channel: Channel) -> State:
        """Test the round that validation prefers, or the frozen networks without clear evidence."""
        best = state.selected
        if best and self.on_evidence and best.scores[EVIDENCE] < ENOUGH_EVIDENCE:
            best = None
        snapshot = self.completed(best.snapshot, channel) if best else self.initial_state().latest
        scores, row = super().scores(State(snapshot), channel), dict(state.history[-1])
        macs = sum(x.sizes[2] * (self.cost(x.index).macs or 0) for x in self.scored_clients)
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
        is_tuned = state.selected and state.selected.snapshot.round
        kept = self.blueprints[self.members[0].index].training.tuning if is_tuned else "head"
        return super().findings(state) | {"tuning_kept": kept}

    def loads(self) -> Iterator[Passes]:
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
        """Each with a client that trains it."""
        return {self.genotype_of(client.index): client for client in self.trained}

    def _is_tuned(self, genotype: Choices, snapshot: Snapshot) -> bool:
        return snapshot.round > 0 and genotype in self._tuned_networks

    def _solver(self, genotype: Choices, snapshot: Snapshot) -> HeadSolver:
        if self._is_tuned(genotype, snapshot):
            return self.heads.solver(genotype, self.folder, snapshot.round)
        return self.heads.solver(genotype, self.first_stage, 1)

    def _evidence(self, snapshot: Snapshot, channel: Channel) -> float:
        """A paired test of the Brier scores against the frozen networks', in standard errors."""
        clients = [client for client in largest_first(self.members) if client.sizes[1]]
        layout, frozen = Layout.of_shapes({GAINS: (3,)}, torch.float64), replace(snapshot, round=0)

        def term(client: Member) -> Term:
            first = self.more_arrays(client, frozen)
            arrays = unpacked(self.payload(client, snapshot)) | {FIRST + x: first[x] for x in first}
            task = CompareTuning(
                **self.task_fields(client, snapshot),
                round=snapshot.round,
                first_head=self.task_fields(client, frozen)["head"],
            )
            return vector_term(task, packed(arrays), layout, limit=4 * client.sizes[1] ** 2)

        total = add_up(channel, GAINS, layout, map(term, clients), in_clear=len(clients) == 1)
        fall, squares, hits = total.sum_of(GAINS).tolist()
        # A surer network has a lower Brier score too, so it must not get fewer images right.
        if squares <= ROUNDING**2 or hits < -ROUNDING:
            return 0.0
        return fall / math.sqrt(squares)
