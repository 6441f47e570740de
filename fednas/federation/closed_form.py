"""Each network's head, solved in one round from the sums of its clients' features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fednas.data.images import Shard
from fednas.errors import FedNASError
from fednas.federation.preparation import Preparation
from fednas.federation.probing import Prober, Question
from fednas.federation.ridge import solve
from fednas.federation.state import Row, Shelf, State
from fednas.federation.tasks import Execute
from fednas.models.heads import head_tensors
from fednas.tensors import Tensors

# Regression aims at outputs of 0 and 1. As logits, they would be far too unsure.
LOGIT_SCALE = 8.0
WEIGHT, BIAS = "weight", "bias"


@dataclass
class ClosedFormHeads(Preparation):
    name = "head"
    rounds = 1

    prober: Prober
    questions: Sequence[Question]
    networks: str = ""

    @property
    def tasks_per_round(self) -> int:
        return sum(len(clients) for _, clients in self.questions)

    def round(self, state: State, execute: Execute, shelf: Shelf) -> tuple[Tensors, Row]:
        """Gives each network's head, and any BN statistics that were measured, under its number."""
        questions = [
            (network, [replace(client, val=Shard.empty()) for client in clients])
            for network, clients in self.questions
        ]
        found: dict[str, Tensor] = {}
        for number, answer in enumerate(self.prober.pooled(questions, 1, execute)):
            if not answer.train.is_finite():
                raise FedNASError(
                    "The network's features are not finite, so closed_form_head has no answer. "
                    "Check the pretrained weights, or remove closed_form_head."
                )
            head = solve(answer.train)
            own = {name: each / answer.images for name, each in answer.statistics.items()}
            own |= {WEIGHT: LOGIT_SCALE * head.weight.T, BIAS: LOGIT_SCALE * head.bias}
            found |= {f"{number}/{name}": torch.tensor(own[name]).float() for name in own}
        return Tensors.of(found), {"clients": self.tasks_per_round}


def solved(result: Mapping[str, Tensor], number: int, network: nn.Module) -> dict[str, Tensor]:
    """That network's part of the round's result, by the names of its own tensors."""
    prefix = f"{number}/"
    own = {name.removeprefix(prefix): result[name] for name in result if name.startswith(prefix)}
    return head_tensors(network, own.pop(WEIGHT), own.pop(BIAS)) | own
