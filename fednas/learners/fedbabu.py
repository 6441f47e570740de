"""FedBABU (Oh et al., 2022): clients train only the body together, and then fine-tune it all.

The head is a network's last linear layer, and the body is the rest. A `Visit` is one client's turn
in a round, with the server's tensors and the client's training images.
"""

import torch
from torch import nn

from fednas.errors import FedNASError
from fednas.learners.supervised import Learner, Outcome, Visit
from fednas.learners.training import Training
from fednas.tensors import Tensors


class FedBabu(Learner):
    """FedAvg on the body, under a head that keeps its initial weights."""

    only_personalized = True

    def __init__(self, network: nn.Module, settings: Training) -> None:
        """Find the names of the head's weights, and refuse a network that has no linear head."""
        super().__init__(network, settings)
        head = set(self.head_weights)
        self.head_names = {name for name, weight in network.named_parameters() if weight in head}
        if not head:
            raise FedNASError("baseline=fedbabu needs a linear head. Use another model.")

    def train_round(self, visit: Visit) -> Outcome:
        """Train the global model's body on the client's images, and send all but the head."""
        self.receive(visit)
        if not self.body_weights:  # a frozen body leaves nothing to train before the fine-tuning
            labels = torch.tensor(visit.feed.shard.labels)
            loss = nn.functional.cross_entropy(self.logits(visit.feed), labels).item()
            return Outcome(Tensors.of({}), None, loss)
        with self.training_only(self.body_weights):
            loss = self.fit(visit)
        trained = self.dump()
        return Outcome(trained.only(set(trained) - self.head_names), None, loss)

    def server_step(self, previous: Tensors, average: Tensors) -> Tensors:
        """Return the clients' `average`, with the head of the `previous` global model.

        No client sends the head, but the noise of differential privacy would move it.
        """
        return average.updated(previous.only(self.head_names))
