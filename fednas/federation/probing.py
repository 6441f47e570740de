"""Asking clients what a network's features are like. Sums come back, and never an image's own."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice
from operator import add

from torch import nn

from fednas.data.augment import Augmentation
from fednas.data.images import Pixels, Shard
from fednas.data.splits import Client
from fednas.federation.tasks import Blueprint, Execute, FeatureSums, Probe, Start
from fednas.learners.supervised import Learner
from fednas.learners.training import Training

Question = tuple[Callable[[], nn.Module], Sequence[Client]]  # a network, and whom to ask


@dataclass(frozen=True)
class Prober:
    pixels: Pixels
    augmentation: Augmentation
    settings: Training
    seed: int
    start: Start | None  # gives each network its weights
    measures_norms: bool

    def pooled(
        self, questions: Sequence[Question], round: int, execute: Execute
    ) -> Iterator[FeatureSums]:
        """For each question, the sum of its clients' answers."""
        answers = execute(self.tasks(questions, round))
        for _, clients in questions:
            yield reduce(add, islice(answers, len(clients)))
        next(answers, None)  # lets the executor end its work

    def tasks(self, questions: Iterable[Question], round: int) -> Iterator[Probe]:
        for network, clients in questions:
            blueprint = Blueprint(network, Learner, self.settings, self.seed)
            weights = blueprint.build(start=self.start).dump()
            for client in clients:
                blind = replace(client, test=Shard.empty())
                yield Probe(
                    *(blueprint, self.pixels, self.augmentation, blind, round, weights, None),
                    measures_norms=self.measures_norms,
                )
