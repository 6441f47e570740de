"""FedRoD (Chen and Chao, 2022): a class-balanced global model, plus a head for each client.

A client predicts by g + h(f). Here g is the global model's logits, f is the input of its last
linear layer, and h is the client's personal linear head. A `Visit` is one client's turn in a round.
It has the server's tensors as `shared`, h as `personal`, and the training images as `feed`.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fednas.data.batches import Batch
from fednas.learners.supervised import Learner, Outcome, Visit
from fednas.learners.training import Training
from fednas.tensors import Tensors


class FedRod(Learner):
    """A client that trains g with the balanced softmax, CE(g + log n), and h with CE(g + h(f)).

    n counts its training images by class. In the second loss, g and f count as constants.
    """

    only_personalized = True

    def __init__(self, network: nn.Module, settings: Training) -> None:
        """Add the weight and bias of the personal head h, outside the network."""
        super().__init__(network, settings)
        self.personal_weight = nn.Parameter(torch.zeros_like(self.linear_head.weight))
        self.personal_bias = nn.Parameter(self.personal_weight.new_zeros(self.linear_head.classes))

    def receive(self, visit: Visit) -> None:
        """Load the global model and the client's h, which starts at zero, and count its classes."""
        super().receive(visit)
        labels = torch.tensor(visit.feed.shard.labels)
        counts = labels.bincount(minlength=self.linear_head.classes)
        self.log_counts = counts.to(self.personal_bias).log()  # −∞ drops a class from the softmax
        with torch.no_grad():
            self.personal_weight[:] = visit.personal["weight"] if visit.personal else 0
            self.personal_bias[:] = visit.personal["bias"] if visit.personal else 0

    def objective(self, batch: Batch) -> Tensor:
        """Compute a batch's loss: the global model's balanced loss plus the personal head's."""
        features, logits = self.features_and_logits(batch.images)
        correction = F.linear(features.detach(), self.personal_weight, self.personal_bias)
        personal_logits = logits.detach() + correction
        balanced_loss = F.cross_entropy(logits + self.log_counts, batch.labels)
        return balanced_loss + self.loss(personal_logits, batch.labels)

    def train_round(self, visit: Visit) -> Outcome:
        """Train the global model, which the client sends, together with h, which it keeps."""
        self.receive(visit)
        with self.training_only([*self.weights, self.personal_weight, self.personal_bias]):
            loss = self.fit(visit)
        personal_head = Tensors.of({"weight": self.personal_weight, "bias": self.personal_bias})
        return Outcome(self.dump(), personal_head, loss)

    def personalize(self, visit: Visit) -> None:
        """Load the global model, and add h to its last layer, so that it gives g + h(f)."""
        self.receive(visit)
        if not visit.personal:  # the client has never trained, so it fits its h now
            with self.training_only([self.personal_weight, self.personal_bias]):
                self.fit(visit, adapting=True)
        self.linear_head.add(self.personal_weight, self.personal_bias)
