"""The stage that trains backbones through their sites' own heads, and then tests them once."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fednas.federation import evaluate
from fednas.federation.backbones.asking import Sites
from fednas.federation.federated import Federated
from fednas.federation.line import Line
from fednas.federation.parts import Part
from fednas.federation.roster import Member, largest_first
from fednas.federation.stage import EVIDENCE, Passes
from fednas.federation.state import MACS, SCORING_TRAFFIC, Row, Selection, Snapshot, State
from fednas.learners.training import Tuning
from fednas.models.size import WITH_GRADIENTS
from fednas.site import ridge
from fednas.site.messages import OWN, packed, unpacked
from fednas.site.tally import ENOUGH_EVIDENCE
from fednas.spaces.budget import Cost

PROMISING = 1.0  # standard errors of a gain that are worth another round
USUAL_ROUNDS = 2  # of tuning=auto, for an estimate


@dataclass(kw_only=True)
class Tuned(Federated):
    sites: Sites
    tuning: Tuning
    trained: Sequence[Member]
    images: int  # that heads are solved from

    @cached_property
    def members(self) -> list[Member]:
        return list(self.trained or self.sites.members)

    def scores(self, state: State, line: Line) -> dict[str, Any] | None:
        """On validation images, each also paired with the frozen network's answer."""
        clients = largest_first(self.members)
        answers = list(line.ask(self.scorings(clients, state.latest, images="val", stores=False)))
        scored = zip(clients, answers, strict=True)
        found = evaluate.pooled(scored, self.roster, self.unseen, self.personalized, tested=False)
        gains = [answer[0].gain for answer in answers if answer and answer[0].gain]
        fall, norms, hits = np.reshape(gains, (-1, 3)).T
        # A surer network has a lower Brier score too, so it must also name more images rightly.
        evidence = fall.sum() / math.hypot(*norms) if hits.sum() > 0 and norms.any() else 0.0
        return found and found | {EVIDENCE: float(evidence)}

    def ended_by(self, state: State) -> str | None:
        reason = super().ended_by(state)
        if self.tuning != "auto":
            return reason
        rows = state.history[self.eval_every - 1 :: self.eval_every]
        *earlier, last = [PROMISING, *(row[EVIDENCE] for row in rows if EVIDENCE in row)]
        return reason or ("no further gain" if earlier and last <= max(earlier) else None)

    def is_stuck(self, history: Sequence[Row]) -> bool:
        return self.tuning != "auto" and super().is_stuck(history)

    def concluded(self, state: State, line: Line) -> State:
        best = state.selected
        if best and self.tuning == "auto" and best.scores[EVIDENCE] < ENOUGH_EVIDENCE:
            best = None
        snapshot = best.snapshot if best else self.initial_state().latest
        scores, row = super().scores(State(snapshot), line), dict(state.history[-1])
        frozen = (x.sizes[2] * (self.cost(x.index).macs or 0) for x in self._scored)
        spent = line.up, line.down, line.macs + sum(frozen)
        for name, amount in zip((*SCORING_TRAFFIC, MACS), spent, strict=True):
            row[name] = row.get(name, 0) + amount
        row |= {"unscored": line.absent + line.left_out} if line.absent + line.left_out else {}
        selected = Selection(snapshot, scores) if scores else None
        return replace(state, selected=selected, history=(*state.history[:-1], row))

    def cost(self, index: int) -> Cost:
        genotype = self.given.genotypes[index := self._client(index)]
        return self.given.costs.get((index, genotype)) or self.sites.space.facts(genotype).cost

    def findings(self, state: State) -> dict[str, Any]:
        is_tuned = state.selected and state.selected.snapshot.round
        kept = self.blueprints[self.members[0].index].training.tuning if is_tuned else "head"
        return super().findings(state) | {"tuning_kept": kept}

    def loads(self) -> Iterator[Passes]:
        rounds = min(self.rounds, USUAL_ROUNDS) if self.tuning == "auto" else self.rounds
        for client in self._scored:
            yield Passes(self.blueprints[self._client(client.index)], client.sizes[2], 0)
        for client in self.trained if rounds else ():
            blueprint, times = self.blueprints[client.index], rounds * self.tasks_per_round
            epochs, sent = blueprint.training.local_epochs, self.part(client.index).on_client.nbytes
            images = (1 + WITH_GRADIENTS) * epochs * client.train + client.sizes[1]
            yield Passes(blueprint, times / len(self.trained) * images, 2 * sent * self.rounds)

    def _addressed(
        self, clients: Iterable[Member], snapshot: Snapshot
    ) -> Iterator[tuple[Member, Part, dict[str, Any], bytes]]:
        for client, part, fields, payload in super()._addressed(clients, snapshot):
            index = self._client(client.index)
            own, common = (
                self.given.own_heads.get(index),
                self.given.heads.get(self.given.genotypes[index]),
            )
            if own is None and common:
                own = ridge.as_head(common)
            if own is not None:
                payload = packed(unpacked(payload) | {OWN: own})
            yield (
                client,
                part,
                fields | {"solving": self.sites.solving(client, self.images)},
                payload,
            )

    def _client(self, index: int) -> int:
        return index if index < len(self.blueprints) else 0  # the test set meets the one network
