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
from fednas.federation.tasks import Blueprint, Execute, FeatureSums, Probe, Start, Train
from fednas.learners.supervised import Learner
from fednas.learners.training import Training
from fednas.tensors import Tensors

Question = tuple[Callable[[], nn.Module], Sequence[Client]]  # a network, and whom to ask
_Inputs = tuple[Blueprint, Pixels, Augmentation, Client, int, Tensors, None]  # of a task


@dataclass
class _Trial:
    blueprint: Blueprint
    clients: Sequence[Client]
    weights: Tensors


@dataclass(frozen=True)
class Prober:
    pixels: Pixels
    augmentation: Augmentation
    settings: Training
    seed: int
    start: Start | None  # gives each network its weights
    measures_norms: bool
    trial_epochs: int = 0  # of training, before a network is asked about

    def pooled(
        self, questions: Sequence[Question], round: int, execute: Execute
    ) -> Iterator[FeatureSums]:
        """For each question, the sum of its clients' answers."""
        trials: Iterable[_Trial] = map(self._trial, questions)
        if self.trial_epochs:
            trials = self._trained(list(trials), execute)
        answers = execute(task for trial in trials for task in self._probes(trial, round))
        for _, clients in questions:
            yield reduce(add, islice(answers, len(clients)))
        next(answers, None)  # lets the executor end its work

    def first_tasks(self, question: Question) -> tuple[Probe, Train]:
        """One of each kind, to be timed."""
        trial = self._trial(question)
        return next(self._probes(trial, 1)), Train(*self._inputs(trial, trial.clients[0], 1))

    def _trial(self, question: Question) -> _Trial:
        blueprint = Blueprint(question[0], Learner, self.settings, self.seed)
        return _Trial(blueprint, question[1], blueprint.build(start=self.start).dump())

    def _trained(self, trials: list[_Trial], execute: Execute) -> list[_Trial]:
        """Each network goes from client to client. Averaging so few steps would waste most."""
        for epoch in range(1, self.trial_epochs + 1):
            for turn in range(max((len(trial.clients) for trial in trials), default=0)):
                due = [trial for trial in trials if turn < len(trial.clients)]
                tasks = [Train(*self._inputs(each, each.clients[turn], epoch)) for each in due]
                for trial, update in zip(due, execute(tasks), strict=True):
                    trial.weights = update.shared
        return trials

    def _probes(self, trial: _Trial, round: int) -> Iterator[Probe]:
        for client in trial.clients:
            yield Probe(*self._inputs(trial, client, round), self.measures_norms)

    def _inputs(self, trial: _Trial, client: Client, round: int) -> _Inputs:
        blind = replace(client, test=Shard.empty())
        return trial.blueprint, self.pixels, self.augmentation, blind, round, trial.weights, None
