"""Each network's head, solved in one round from the sums of its clients' features."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fednas.errors import FedNASError
from fednas.federation.channel import Channel
from fednas.federation.probing import Probing
from fednas.federation.stage import Load, Stage, StageResult
from fednas.federation.state import Row, Snapshot, State
from fednas.models.heads import head_tensors
from fednas.site.ridge import LOGIT_SCALE, solve
from fednas.tensors import Tensors

WEIGHT, BIAS = "weight", "bias"


@dataclass(kw_only=True)
class ClosedFormHeads(Stage):
    probings: Mapping[Any, Probing]  # by genotype

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        """Gives each network's head, and any BN statistics that were measured, under its number."""
        found: dict[str, Tensor] = {}
        for number, probing in enumerate(self.probings.values()):
            # A copy, so that its network is not held on to.
            if pooled := replace(probing).pooled(channel, 1):
                weight, bias, _ = solve(pooled.train)
                own = pooled.norms | {WEIGHT: LOGIT_SCALE * weight.T, BIAS: LOGIT_SCALE * bias}
                found |= {f"{number}/{name}": torch.tensor(own[name]).float() for name in own}
        if not found:
            raise FedNASError(
                "No client gave finite features, so closed_form_head has no answer. Check the "
                "pretrained weights, or remove closed_form_head."
            )
        return Snapshot(1, Tensors.of(found)), {
            "clients": self.tasks_per_round - len(channel.absent)
        }

    def hand_over(self, state: State) -> StageResult:
        found, heads = state.latest.shared, {}
        for number, (genotype, probing) in enumerate(self.probings.items()):
            own = {x.partition("/")[2]: found[x] for x in found if x.startswith(f"{number}/")}
            if own:  # or none of its clients has answered, and it keeps the head that it has
                with torch.random.fork_rng([]):
                    network = probing.blueprint.new_network()
                heads[genotype] = head_tensors(network, own.pop(WEIGHT), own.pop(BIAS)) | own
        return replace(self.given, heads=heads)

    def loads(self) -> Iterator[Load]:
        return (load for each in self.probings.values() for load in replace(each).loads(1))
