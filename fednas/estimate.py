"""What a run will cost, from a few timed steps on this machine."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from fednas.data.splits import Client
from fednas.federation.evaluate import scoring_clients
from fednas.federation.phase import Phase
from fednas.federation.tasks import Score, Train
from fednas.federation.worker import Worker
from fednas.findings import network_sizes
from fednas.genotypes import random_genotype
from fednas.plan import Plan, Stage

FEWEST_IMAGES = 4
ENOUGH_SECONDS = 0.3  # for one timing to stand out from the clock's noise


class Estimate(NamedTuple):
    phase: str
    rounds: int
    model: str
    parameters: int
    macs: int
    bytes_per_round: float  # up and down together
    seconds: float  # on one worker


class Pace(NamedTuple):
    """A task's seconds."""

    fixed: float
    per_image: float

    @classmethod
    def of(cls, work: Callable[[int], object], fewest_timed: int, most_timed: int) -> "Pace":
        def timed(images: int) -> float:
            started = time.perf_counter()
            work(images)
            return time.perf_counter() - started

        # The first call also builds the network and compiles its kernels.
        least = min(timed(FEWEST_IMAGES) for _ in range(3))
        images, enough = max(fewest_timed, 2 * FEWEST_IMAGES), max(ENOUGH_SECONDS, 3 * least)
        while (seconds := timed(images)) < enough and images < most_timed:
            images *= 4
        per_image = max(0, seconds - least) / (images - FEWEST_IMAGES)
        return cls(seconds - images * per_image, per_image)

    def __call__(self, images: int) -> float:
        return max(0, self.fixed) + self.per_image * images


def estimates(plan: Plan, device: torch.device) -> list[Estimate]:
    """One for each phase. A random genotype stands in for one that is still to be found."""
    first = plan.first_stage()
    model = "derived" if first.genotypes else plan.settings.model.name
    stages = [(first, model)]
    if plan.searches and plan.retrains:
        stand_in = plan.retraining([random_genotype(plan.settings, plan.limits)])
        stages.append((stand_in, "derived (a random genotype stands in)"))
    return [_estimate(plan, stage, model, device) for stage, model in stages]


def _estimate(plan: Plan, stage: Stage, model: str, device: torch.device) -> Estimate:
    phase, sizes = stage.phase, network_sizes(plan, stage)
    sent = fmean(phase.layout(client).nbytes for client in phase.federation.clients)
    trial = _Trial(phase, device)
    scorings = math.ceil(phase.rounds / phase.eval_every)
    return Estimate(
        phase.name,
        phase.rounds,
        model,
        round(fmean(size["parameters"] for size in sizes)),
        round(fmean(size["macs"] for size in sizes)),
        2 * sent * plan.clients_per_round,
        phase.rounds * plan.sampling_rate * trial.training() + scorings * trial.scoring(),
    )


class _Trial:
    """Times real tasks on a few of one client's training images, and throws the answers away."""

    def __init__(self, phase: Phase, device: torch.device) -> None:
        self.phase, self.worker = phase, Worker(device)
        self.clients = phase.federation.clients
        self.client = max(self.clients, key=lambda client: len(client.train))
        blueprint = phase.blueprints[self.client.index]
        self.settings = blueprint.settings
        one_epoch = self.settings.model_copy(update={"local_epochs": 1})
        self.inputs: dict[str, Any] = {
            "blueprint": replace(blueprint, settings=one_epoch),
            "pixels": phase.federation.images.pixels,
            "augmentation": phase.augmentation,
            "round": phase.rounds,  # past any warm-up
            "shared": phase.initial_state().latest.shared.select(phase.layout(self.client)),
            "personal": None,
        }

    def training(self) -> float:
        """The seconds of a round that every client joins."""
        pace = self._pace(lambda images: Train(client=self._with(images), **self.inputs))
        return sum(pace(len(each.train) * self.settings.local_epochs) for each in self.clients)

    def scoring(self) -> float:
        personalized = self.phase.personalized

        def score(train: int, val: int) -> Score:
            return Score(client=self._with(train, val), personalize=personalized, **self.inputs)

        predicting = self._pace(lambda images: score(2, images))
        test_passes = 2 if personalized and self.phase.learner.has_global_model else 1
        scored = scoring_clients(self.phase)
        seconds = sum(predicting(len(each.val) + test_passes * len(each.test)) for each in scored)
        if personalized:
            adapting = self._pace(lambda images: score(images, 1))
            seconds += adapting.per_image * sum(len(each.train) for each in self.clients)
        return seconds

    def _pace(self, task: Callable[[int], Train | Score]) -> Pace:
        # Two batches make one step of a search.
        most = len(self.client.train)
        fewest = min(2 * self.settings.batch_size, most)
        return Pace.of(lambda images: self.worker.perform(task(images)), fewest, most)

    def _with(self, train: int, val: int = 1) -> Client:
        held = self.client.train
        shards = (held[np.arange(count) % len(held)] for count in (train, val, 1))
        return Client(self.client.index, self.client.id, *shards)
