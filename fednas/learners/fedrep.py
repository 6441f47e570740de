"""FedRep (Collins et al., 2021): one body for all, and a head for each client."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import nn

from fednas.errors import FedNASError
from fednas.learners import sharing
from fednas.learners.supervised import Learner, Outcome, Visit
from fednas.learners.training import Training
from fednas.options import Count


class FedRep(Learner):
    """A client trains its head with the body frozen, then the body with the head frozen."""

    only_personalized = True
    always_local = ("head",)

    def __init__(self, network: nn.Module, settings: Training, head_epochs: Count = 10) -> None:
        super().__init__(network, settings)
        self.head_epochs, self.in_round = head_epochs, False
        names = set(sharing.head(network))
        trained = [pair for pair in network.named_parameters() if pair[1].requires_grad]
        self.head = [weight for name, weight in trained if name in names]
        self.body = [weight for name, weight in trained if name not in names]
        if not (self.head and self.body):
            raise FedNASError("baseline=fedrep needs a linear head and a body. Use another model.")

    def train_round(self, visit: Visit) -> Outcome:
        self.receive(visit)
        self._fit_head(replace(visit, feed=visit.feed.keyed("head")), in_round=True)
        with self._training_only(self.body, self.head):
            loss = self.fit(visit)
        return Outcome(self.dump(), None, loss)

    def personalize(self, visit: Visit) -> None:
        self.receive(visit)
        self._fit_head(visit, in_round=False)

    @property
    def epochs(self) -> int:
        return self.head_epochs if self.adapting and self.in_round else super().epochs

    def _fit_head(self, visit: Visit, in_round: bool) -> None:
        self.in_round = in_round
        with self._training_only(self.head, self.body):
            self.fit(visit, adapting=True)

    @contextmanager
    def _training_only(
        self, trained: list[nn.Parameter], frozen: list[nn.Parameter]
    ) -> Iterator[None]:
        everything, self.weights = self.weights, trained
        for weight in frozen:
            weight.requires_grad = False
        try:
            yield
        finally:
            self.weights = everything
            for weight in frozen:
                weight.requires_grad = True
