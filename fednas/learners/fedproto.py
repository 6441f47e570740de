"""FedProto (Tan et al., 2022): no weights travel, only each class's mean feature."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fednas.data.batches import Batch
from fednas.learners.supervised import Learner, Outcome, Visit
from fednas.learners.training import Training
from fednas.options import NonNegative
from fednas.tensors import Tensors

MEAN = "class_mean:"  # then the class's number
NEVER = -1e4  # the logit of a class that a client has no images of


class FedProto(Learner):
    """Each client trains its own network with CE + λ·MSE(f, global mean of the image's class).

    `pull` is λ. An image is then given the class whose mean is nearest to its features f.
    """

    has_global_model = False
    only_personalized = True
    serves_new_clients = False
    allows_privacy = False
    sends_features = True
    always_local = ("*",)

    def __init__(self, network: nn.Module, settings: Training, pull: NonNegative = 1.0) -> None:
        super().__init__(network, settings)
        self.pull = pull
        self.names = [f"{MEAN}{label}" for label in range(self.linear_head.classes)]

    def initial_shared(self) -> Tensors:
        unknown = torch.zeros_like(self.linear_head.weight[0])
        return Tensors.of({**self.dump(), **dict.fromkeys(self.names, unknown)})

    def images_behind(self, name: str, class_counts: np.ndarray) -> int:
        return int(class_counts[int(name.removeprefix(MEAN))])

    def receive(self, visit: Visit) -> None:
        super().receive(visit)
        self.means = torch.stack([visit.shared[name] for name in self.names]).to(self.device)
        self.is_known = self.means.any(1)

    def objective(self, batch: Batch) -> Tensor:
        features, logits = self.features_and_logits(batch.images)
        is_known = self.is_known[batch.labels, None]
        targets = torch.where(is_known, self.means[batch.labels], features.detach())
        return self.loss(logits, batch.labels) + self.pull * F.mse_loss(features, targets)

    def train_round(self, visit: Visit) -> Outcome:
        self.receive(visit)
        loss = self.fit(visit)
        means = {self.names[label]: mean for label, mean in self.own_means(visit).items()}
        return Outcome(Tensors.of({**self.dump(), **means}), None, loss)

    def personalize(self, visit: Visit) -> None:
        """The mean m that is nearest to f has the largest m·f − ‖m‖²/2, which is linear in f."""
        self.receive(visit)
        weight = torch.zeros_like(self.means)
        bias = torch.full_like(weight[:, 0], NEVER)
        for label, own_mean in self.own_means(visit).items():
            weight[label] = self.means[label] if self.is_known[label] else own_mean
            bias[label] = -weight[label].square().sum() / 2
        self.linear_head.replace(weight, bias)

    def own_means(self, visit: Visit) -> dict[int, Tensor]:
        """Give the mean feature of each class among the client's training images."""
        self.refresh_norms(visit)
        features, labels = self.features_of(visit.feed), torch.tensor(visit.feed.shard.labels)
        return {label: features[labels == label].mean(0) for label in labels.unique().tolist()}
