"""FedDBE (Zhang et al., 2023): all clients' features share one mean, and each adds its own bias.

An image's features f are the input of the network's head, which is its last linear layer. The
"agreed mean" is the mean of f over all clients, measured once in the first round. A `Visit` is one
client's turn in a round. It has the server's tensors as `shared`, the client's bias b as
`personal`, and its training images as `feed`.
"""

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

MEAN = "feature_mean:all"  # the agreed mean's name among the server's tensors


class FedDbe(Learner):
    """FedAvg with the loss CE(head(f + b)) + κ/2·MSE(m, agreed mean).

    m ← (1 − μ)m + μ·mean(f) is a running mean over the batches of the client's round.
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
        """Set up FedDBE's client, with a bias b outside the network.

        Args:
            pull: κ, the strength with which m is pulled towards the agreed mean.
            mean_rate: μ, the share that each batch has in m.
        """
        super().__init__(network, settings)
        self.pull = pull
        self.mean_rate = mean_rate
        self.personal_bias = nn.Parameter(torch.zeros_like(self.linear_head.weight[0]))

    def initial_shared(self) -> Tensors:
        """Return the network's tensors, and an agreed mean of zeros, which means none yet."""
        return Tensors.of({**self.dump(), MEAN: torch.zeros_like(self.personal_bias)})

    def receive(self, visit: Visit) -> None:
        """Load the global model, the agreed mean and the client's b, and reset m to zero."""
        super().receive(visit)
        self.agreed_mean = visit.shared[MEAN].to(self.device)
        self.has_agreed_mean = bool(visit.shared[MEAN].any())
        self.running_mean = torch.zeros_like(self.agreed_mean)
        with torch.no_grad():
            self.personal_bias[:] = visit.personal["bias"] if visit.personal else 0

    def objective(self, batch: Batch) -> Tensor:
        """Compute a batch's loss, and update m. Without an agreed mean there is no penalty."""
        features, logits = self.features_and_logits(batch.images)
        # The head is linear, so head(f + b) = head(f) + Wb.
        loss = self.loss(logits + self.linear_head.weight @ self.personal_bias, batch.labels)
        if not self.has_agreed_mean:
            return loss
        self.running_mean = self.running_mean.detach().lerp(features.mean(0), self.mean_rate)
        return loss + self.pull / 2 * F.mse_loss(self.running_mean, self.agreed_mean)

    def train_round(self, visit: Visit) -> Outcome:
        """Train the global model, which the client sends, together with b, which it keeps.

        Until there is an agreed mean the round is FedAvg's, and the client also sends its mean f.
        """
        self.receive(visit)
        if not self.has_agreed_mean:
            loss = self.fit(visit)
            trained = self.dump()
            self.refresh_norms(visit)
            client_mean = self.features_of(visit.feed).mean(0)
            return Outcome(Tensors.of({**trained, MEAN: client_mean}), None, loss)
        with self.training_only([*self.weights, self.personal_bias]):
            loss = self.fit(visit)
        return Outcome(self.dump(), Tensors.of({"bias": self.personal_bias}), loss)

    def personalize(self, visit: Visit) -> None:
        """Load the global model, and fold the client's b into the bias of its head."""
        self.receive(visit)
        if not visit.personal:  # the client has never trained a b, so it fits one now
            with self.training_only([self.personal_bias]):
                self.fit(visit, adapting=True)
        self.linear_head.add(bias=self.linear_head.weight @ self.personal_bias)
