"""FedProto (Tan et al., 2022): clients send no weights, only each class's mean feature.

An image's features f are the input of the network's head, which is its last linear layer. A `Visit`
is one client's turn in a round. It has the server's tensors as `shared`, completed with the
client's own network, and the client's training images as `feed`.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fednas.data.batches import Batch
from fednas.learners.supervised import Learner, Outcome, Visit
from fednas.learners.training import Training
from fednas.options import NonNegative
from fednas.tensors import Tensors

MEAN = "class_mean:"  # a class's mean is the tensor with this name, followed by the class's number
ABSENT_CLASS_LOGIT = -1e4  # so that a client never predicts a class that it has no images of


class FedProto(Learner):
    """Each client trains its own network with CE + λ·MSE(f, global mean of the image's class).

    It then predicts the class whose mean is nearest to an image's features f.
    """

    has_global_model = False
    only_personalized = True
    serves_new_clients = False
    allows_privacy = False
    sends_features = True
    always_local = ("*",)

    def __init__(self, network: nn.Module, settings: Training, pull: NonNegative = 1.0) -> None:
        """Set up FedProto's client. `pull` is λ, the weight of the distance to the class's mean."""
        super().__init__(network, settings)
        self.pull = pull
        self.mean_names = [f"{MEAN}{label}" for label in range(self.linear_head.classes)]

    def initial_shared(self) -> Tensors:
        """Return the network's tensors, and for each class a mean of zeros, which means unknown."""
        unknown = torch.zeros_like(self.linear_head.weight[0])
        return Tensors.of({**self.dump(), **dict.fromkeys(self.mean_names, unknown)})

    def images_behind(self, name: str, class_counts: np.ndarray) -> int:
        """Count the client's training images of the class whose mean is the tensor `name`."""
        return int(class_counts[int(name.removeprefix(MEAN))])

    def receive(self, visit: Visit) -> None:
        """Load the client's own network, and the server's class means as classes × width."""
        super().receive(visit)
        means = [visit.shared[name] for name in self.mean_names]
        self.global_means = torch.stack(means).to(self.device)
        self.is_known = self.global_means.any(1)

    def objective(self, batch: Batch) -> Tensor:
        """Compute a batch's loss. An image whose class has no global mean yet is not pulled."""
        features, logits = self.features_and_logits(batch.images)
        is_known = self.is_known[batch.labels, None]
        targets = torch.where(is_known, self.global_means[batch.labels], features.detach())
        return self.loss(logits, batch.labels) + self.pull * F.mse_loss(features, targets)

    def train_round(self, visit: Visit) -> Outcome:
        """Train the client's network, which stays local, and send its classes' mean features."""
        self.receive(visit)
        loss = self.fit(visit)
        client_means = self.compute_client_means(visit)
        means_by_name = {self.mean_names[label]: mean for label, mean in client_means.items()}
        return Outcome(Tensors.of({**self.dump(), **means_by_name}), None, loss)

    def personalize(self, visit: Visit) -> None:
        """Load the client's network, and make its head predict the class with the nearest mean.

        The mean m that is nearest to f has the largest m·f − ‖m‖²/2, which is linear in f. Where
        the server has no mean of a class, the client's own stands in.
        """
        self.receive(visit)
        weight = torch.zeros_like(self.global_means)
        bias = torch.full_like(weight[:, 0], ABSENT_CLASS_LOGIT)
        for label, client_mean in self.compute_client_means(visit).items():
            weight[label] = self.global_means[label] if self.is_known[label] else client_mean
            bias[label] = -weight[label].square().sum() / 2
        self.linear_head.replace(weight, bias)

    def compute_client_means(self, visit: Visit) -> dict[int, Tensor]:
        """Compute the mean feature of each class among the client's training images, by class."""
        self.refresh_norms(visit)
        features = self.features_of(visit.feed)
        labels = torch.tensor(visit.feed.shard.labels)
        return {label: features[labels == label].mean(0) for label in labels.unique().tolist()}
