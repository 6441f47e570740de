"""The stage that trains backbones through their sites' own heads, and then tests them once.

Each round ends by solving the heads again. Most of the harm that fine-tuning does is a head that no
longer suits the features.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fednas.federation import evaluate
from fednas.federation.backbones.asking import Asking
from fednas.federation.backbones.heads import OwnHeads, common_heads
from fednas.federation.channel import Channel
from fednas.federation.federated import Federated
from fednas.federation.parts import Part
from fednas.federation.roster import Member, largest_first
from fednas.federation.stage import EVIDENCE, Passes
from fednas.federation.state import MACS, SCORING_TRAFFIC, Row, Selection, Snapshot, State
from fednas.models.size import WITH_GRADIENTS
from fednas.site.messages import FIRST, OWN, as_arrays, packed, unpacked
from fednas.site.tally import ENOUGH_EVIDENCE
from fednas.spaces.budget import Cost
from fednas.tensors import Tensors

PROMISING = 1.0  # standard errors of a gain that are worth another round
TINY = 1e-9


@dataclass(kw_only=True)
class Tuned(Federated):
    heads: OwnHeads
    trained: Sequence[Member]
    on_evidence: bool  # whether training goes on, and is kept, only while it gains

    @cached_property
    def members(self) -> list[Member]:
        return list(self.trained or self.heads.sites.members)

    def initial_state(self) -> State:
        weights = super().initial_state().latest.shared
        return State(Snapshot(0, Tensors.union([weights, Tensors.of(self.given.solved)])))

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        latest, row = super().round(state, channel)
        shared, parts = latest.shared, self._trained_parts
        askings = [self._asking(genotype, latest.round) for genotype in parts]
        for asking, part in zip(askings, parts.values(), strict=True):
            asking.blueprint = part.blueprint
            asking.weights = as_arrays(part.received(shared), part.on_client)
        solved = self.heads.solved(askings, channel).only(shared)
        for genotype, head in common_heads(solved, self.given).items():
            shared = shared.updated(parts[genotype].on_the_server(head))
        return replace(latest, shared=shared.updated(solved)), row

    def scores(self, state: State, channel: Channel) -> dict[str, Any] | None:
        """On validation images, each also paired with the frozen network's answer."""
        clients = largest_first(self.members)
        answers = list(
            channel.ask(self.scorings(clients, state.latest, images="val", stores=False))
        )
        scored = zip(clients, answers, strict=True)
        found = evaluate.pooled(scored, self.roster, self.unseen, self.personalized, tested=False)
        gains = [answer[0].gain for answer in answers if answer and answer[0].gain]
        fall, norms, hits = np.reshape(gains, (-1, 3)).T
        # A surer network has a lower Brier score too, so it must not name fewer images rightly.
        evidence = fall.sum() / max(math.hypot(*norms), TINY) if hits.sum() > -TINY else 0.0
        return found and found | {EVIDENCE: float(evidence)}

    def ended_by(self, state: State) -> str | None:
        rows = state.history[self.eval_every - 1 :: self.eval_every]
        *earlier, last = [PROMISING, *(row[EVIDENCE] for row in rows if EVIDENCE in row)]
        stalled = self.on_evidence and earlier and last <= max(earlier)
        return super().ended_by(state) or ("no further gain" if stalled else None)

    def is_stuck(self, history: Sequence[Row]) -> bool:
        return not self.on_evidence and super().is_stuck(history)

    def concluded(self, state: State, channel: Channel) -> State:
        best = state.selected
        if best and self.on_evidence and best.scores[EVIDENCE] < ENOUGH_EVIDENCE:
            best = None
        snapshot = best.snapshot if best else self.initial_state().latest
        scores, row = super().scores(State(snapshot), channel), dict(state.history[-1])
        macs = sum(x.sizes[2] * (self.cost(x.index).macs or 0) for x in self._scored)
        for name, amount in zip(
            (*SCORING_TRAFFIC, MACS), (channel.up, channel.down, macs), strict=True
        ):
            row[name] = row.get(name, 0) + amount
        row |= (
            {"unscored": channel.absent + channel.left_out}
            if channel.absent + channel.left_out
            else {}
        )
        selected = Selection(snapshot, scores) if scores else None
        return replace(state, selected=selected, history=(*state.history[:-1], row))

    def cost(self, index: int) -> Cost:
        genotype = self.given.genotypes[index := self._client(index)]
        counted = self.heads.sites.space.facts(genotype).cost
        return self.given.costs.get((index, genotype), counted)

    def findings(self, state: State) -> dict[str, Any]:
        is_tuned = state.selected and state.selected.snapshot.round
        kept = self.blueprints[self.members[0].index].training.tuning if is_tuned else "head"
        return super().findings(state) | {"tuning_kept": kept}

    def loads(self) -> Iterator[Passes]:
        for client in self._scored:
            yield Passes(self.blueprints[self._client(client.index)], client.sizes[2], 0)
        for client in self.trained:
            blueprint = self.blueprints[client.index]
            times = self.rounds * self.tasks_per_round / len(self.trained)
            images = (1 + WITH_GRADIENTS) * blueprint.training.local_epochs * client.train
            sent = 2 * self.part(client.index).on_client.nbytes
            yield Passes(blueprint, times * images, times * sent)
        for genotype, part in self._trained_parts.items():
            asking, asked = self._asking(genotype, 1), self.heads.asked(genotype)
            sent = len(asked) * (asking.sums_bytes + 2 * part.on_client.nbytes)
            yield Passes(
                part.blueprint, self.rounds * asking.new_images(asked, 0), self.rounds * sent
            )

    @cached_property
    def _trained_parts(self) -> dict[Any, Part]:
        return {self.given.genotypes[each.index]: self.part(each.index) for each in self.trained}

    def _asking(self, genotype: Any, round: int) -> Asking:
        return Asking(self.heads.sites, genotype, self.given, self.folder, round, self.heads.images)

    def _addressed(
        self, clients: Iterable[Member], snapshot: Snapshot
    ) -> Iterator[tuple[Member, Part, dict[str, Any], bytes]]:
        for client, part, fields, payload in super()._addressed(clients, snapshot):
            common = f"common/{self.given.genotypes[self._client(client.index)]}"
            if (name := f"own/{client.index}" if self.personalized else common) in snapshot.shared:
                heads = {OWN: snapshot.shared[name].numpy(), FIRST: self.given.solved[name].numpy()}
                payload = packed(unpacked(payload) | heads)
            solving = self.heads.sites.solving(client, self.heads.images)
            yield client, part, fields | {"solving": solving}, payload

    def _client(self, index: int) -> int:
        return index if index < len(self.blueprints) else 0  # the test set meets the one network
