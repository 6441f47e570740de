"""FedBABU (Oh et al., 2022): only the body trains, until each client fine-tunes the whole."""

import torch
from torch import nn

from fednas.errors import FedNASError
from fednas.learners.supervised import Learner, Outcome, Visit
from fednas.learners.training import Training
from fednas.tensors import Tensors


class FedBabu(Learner):
    """FedAvg on the body, under a head that stays at its start."""

    only_personalized = True

    def __init__(self, network: nn.Module, settings: Training) -> None:
        super().__init__(network, settings)
        head = set(self.head_weights)
        self.head_names = {name for name, weight in network.named_parameters() if weight in head}
        if not head:
            raise FedNASError("baseline=fedbabu needs a linear head. Use another model.")

    def train_round(self, visit: Visit) -> Outcome:
        self.receive(visit)
        if not self.body_weights:  # as under tuning=head, which leaves only the fine-tuning
            labels = torch.tensor(visit.feed.shard.labels)
            loss = nn.functional.cross_entropy(self.logits(visit.feed), labels).item()
            return Outcome(Tensors.of({}), None, loss)
        with self.training_only(self.body_weights):
            loss = self.fit(visit)
        trained = self.dump()
        return Outcome(trained.only(set(trained) - self.head_names), None, loss)

    def server_step(self, previous: Tensors, average: Tensors) -> Tensors:
        """Nobody sends the head, but the noise of `privacy=dp` would move it."""
        return average.updated(previous.only(self.head_names))
