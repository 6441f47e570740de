"""Fed-RoD (Chen and Chao, 2022): a class-balanced global model, plus a head for each client."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fednas.data.batches import Batch
from fednas.learners.supervised import Learner, Outcome, Visit
from fednas.learners.training import Training
from fednas.tensors import Tensors


class FedRod(Learner):
    """The global logits g train with the balanced softmax, CE(g + log n).

    A client's own head h trains with CE(g + h(f)), where g and the features f count as constants.
    """

    only_personalized = True

    def __init__(self, network: nn.Module, settings: Training) -> None:
        super().__init__(network, settings)
        self.own_weight = nn.Parameter(torch.zeros_like(self.linear_head.weight))
        self.own_bias = nn.Parameter(self.own_weight.new_zeros(self.linear_head.classes))

    def receive(self, visit: Visit) -> None:
        super().receive(visit)
        labels = torch.tensor(visit.feed.shard.labels)
        counts = labels.bincount(minlength=self.linear_head.classes)
        self.log_counts = counts.to(self.own_bias).log()  # −∞ leaves a class out of the softmax
        with torch.no_grad():
            self.own_weight[:] = visit.personal["weight"] if visit.personal else 0
            self.own_bias[:] = visit.personal["bias"] if visit.personal else 0

    def objective(self, batch: Batch) -> Tensor:
        features, logits = self.features_and_logits(batch.images)
        own_logits = logits.detach() + F.linear(features.detach(), self.own_weight, self.own_bias)
        balanced = F.cross_entropy(logits + self.log_counts, batch.labels)
        return balanced + self.loss(own_logits, batch.labels)

    def train_round(self, visit: Visit) -> Outcome:
        self.receive(visit)
        with self.training_only([*self.weights, self.own_weight, self.own_bias]):
            loss = self.fit(visit)
        own_head = Tensors.of({"weight": self.own_weight, "bias": self.own_bias})
        return Outcome(self.dump(), own_head, loss)

    def personalize(self, visit: Visit) -> None:
        self.receive(visit)
        if not visit.personal:  # it has never trained
            with self.training_only([self.own_weight, self.own_bias]):
                self.fit(visit, adapting=True)
        self.linear_head.add(self.own_weight, self.own_bias)
