"""FedDBE (Zhang et al., 2023): clients' features share one mean, and each adds its own bias."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fednas.data.batches import Batch
from fednas.learners.supervised import Learner, Outcome, Visit
from fednas.learners.training import Training
from fednas.options import NonNegative, Positive
from fednas.tensors import Tensors

MEAN = "feature_mean:all"


class FedDbe(Learner):
    """The loss is CE(head(f + b)) + κ/2·MSE(m, agreed mean), with a bias b for each client.

    m ← (1 − μ)m + μ·mean(f) follows the batches' features f. `pull` is κ, and `mean_rate` is μ.
    Until there is an agreed mean, a round is FedAvg's, and clients also send their mean feature.
    """

    only_personalized = True
    allows_privacy = False
    sends_features = True

    def __init__(
        self,
        network: nn.Module,
        settings: Training,
        pull: NonNegative = 50.0,
        mean_rate: Annotated[Positive, Field(le=1)] = 1.0,
    ) -> None:
        super().__init__(network, settings)
        self.pull, self.mean_rate = pull, mean_rate
        self.own_bias = nn.Parameter(torch.zeros_like(self.linear_head.weight[0]))

    def initial_shared(self) -> Tensors:
        return Tensors.of({**self.dump(), MEAN: torch.zeros_like(self.own_bias)})

    def receive(self, visit: Visit) -> None:
        super().receive(visit)
        self.agreed_mean = visit.shared[MEAN].to(self.device)
        self.has_agreed = bool(visit.shared[MEAN].any())
        self.running_mean = torch.zeros_like(self.agreed_mean)
        with torch.no_grad():
            self.own_bias[:] = visit.personal["bias"] if visit.personal else 0

    def objective(self, batch: Batch) -> Tensor:
        features, logits = self.features_and_logits(batch.images)
        # The head is linear, so head(f + b) = head(f) + Wb.
        loss = self.loss(logits + self.linear_head.weight @ self.own_bias, batch.labels)
        if not self.has_agreed:
            return loss
        self.running_mean = self.running_mean.detach().lerp(features.mean(0), self.mean_rate)
        return loss + self.pull / 2 * F.mse_loss(self.running_mean, self.agreed_mean)

    def train_round(self, visit: Visit) -> Outcome:
        self.receive(visit)
        if not self.has_agreed:
            loss, trained = self.fit(visit), self.dump()
            self.refresh_norms(visit)
            mean = self.features_of(visit.feed).mean(0)
            return Outcome(Tensors.of({**trained, MEAN: mean}), None, loss)
        with self.training_only([*self.weights, self.own_bias]):
            loss = self.fit(visit)
        return Outcome(self.dump(), Tensors.of({"bias": self.own_bias}), loss)

    def personalize(self, visit: Visit) -> None:
        self.receive(visit)
        if not visit.personal:  # it has never trained a bias
            with self.training_only([self.own_bias]):
                self.fit(visit, adapting=True)
        self.linear_head.add(bias=self.linear_head.weight @ self.own_bias)
