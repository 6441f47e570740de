"""What a run will cost, from a few timed steps on this machine."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from fednas.data.images import Shard
from fednas.data.splits import Client
from fednas.federation.evaluate import scoring_clients
from fednas.federation.phase import Phase
from fednas.federation.probing import Prober, Question
from fednas.federation.tasks import Probe, Score, Train
from fednas.federation.worker import Worker
from fednas.learners.meta import MetaLearner
from fednas.learners.norms import BATCH_NORMS
from fednas.learners.supervised import Learner
from fednas.planning.given_genotypes import random_genotype
from fednas.planning.outset import Outset
from fednas.planning.plan import Plan, Stage
from fednas.running.conclusions import network_sizes
from fednas.running.footprint import refuse_oversized

FEWEST_IMAGES = 16  # each half of a search's images then fills a vector of the fused kernels
ENOUGH_SECONDS = 0.3  # for one timing to stand out from the clock's noise
SLOW_SECONDS = 1.5  # beside which a task's fixed part is small, and a second timing is dear
STAND_IN = "derived (a random genotype stands in)"


class Estimate(NamedTuple):
    phase: str
    rounds: int
    model: str
    parameters: int
    macs: int
    bytes_per_round: float  # up and down together
    seconds: float  # on one worker
    checkpoint_name: str = ""


class Pace(NamedTuple):
    """A task's seconds."""

    fixed: float
    per_image: float

    @classmethod
    def of(
        cls,
        work: Callable[[int], object],
        fewest_timed: int,
        most_timed: int,
        tries: int = 1,
        slow: float = SLOW_SECONDS,
    ) -> "Pace":
        """Each timing is the quickest of that many tries."""

        def once(images: int) -> float:
            started = time.perf_counter()
            work(images)
            return time.perf_counter() - started

        def timed(images: int) -> float:
            return min(once(images) for _ in range(tries))

        least = timed(FEWEST_IMAGES)
        if least > slow:
            return cls(0, least / FEWEST_IMAGES)
        if least < ENOUGH_SECONDS:
            least = min(least, timed(FEWEST_IMAGES))
        images, enough = max(fewest_timed, 2 * FEWEST_IMAGES), max(ENOUGH_SECONDS, 1.5 * least)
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
    stages = [(first, STAND_IN if plan.evolves else model)]
    if plan.searches and plan.retrains:
        stand_in = plan.retraining([random_genotype(plan.settings, plan.limits)])
        stages.append((stand_in, STAND_IN))
    for stage, _ in stages:
        refuse_oversized(stage.phase, plan.spec, device)
    trained = (_estimate(plan, stage, model, device) for stage, model in stages)
    return [*_preparations(plan, first, device), *trained]


def _preparations(plan: Plan, first: Stage, device: torch.device) -> Iterator[Estimate]:
    outset, blueprints = Outset(plan), first.phase.blueprints
    if plan.evolves:
        if shared := outset.shared_training():
            stage = Stage(shared.drawn(1), shared.name)
            yield _estimate(plan, stage, "drawn networks", device, scored=False)
        search = outset.evolution(None)
        questions = [
            (blueprints[tier.clients[0].index].network, tier.clients) for tier in search.tiers
        ]
        costs = [_probing(search.prober, question, device) for question in questions]
        seconds, sent = np.array([search.population_of(tier) for tier in search.tiers]) @ costs
        yield Estimate(
            search.name, search.rounds, "", 0, 0, sent, search.rounds * seconds, search.name
        )
    if plan.settings.closed_form_head:
        heads = outset.closed_form_heads(first, None)
        seconds, sent = np.sum([_probing(heads.prober, q, device) for q in heads.questions], 0)
        yield Estimate(heads.name, heads.rounds, "", 0, 0, sent, seconds, heads.name)


def _probing(prober: Prober, question: Question, device: torch.device) -> tuple[float, float]:
    """The seconds and the bytes of asking all its clients."""
    worker, decoded, clients = Worker(device), len(prober.pixels.open()), question[1]
    probe, train = prober.first_tasks(question)

    def pace(task: Probe | Train) -> Pace:
        def work(images: int) -> object:
            return worker.perform(replace(task, client=_resized(task.client, decoded, images)))

        return Pace.of(work, 2 * FEWEST_IMAGES, len(task.client.train))

    answer = worker.perform(replace(probe, client=_resized(probe.client, decoded, 2, 2)))
    probing = pace(probe)
    seconds = sum(probing(len(each.train) + len(each.val)) for each in clients)
    if epochs := prober.trial_epochs:
        training = pace(train)
        seconds += epochs * sum(training(len(each.train)) for each in clients)
    return seconds, len(clients) * ((1 + 2 * epochs) * probe.shared.layout.nbytes + answer.nbytes)


def _estimate(
    plan: Plan, stage: Stage, model: str, device: torch.device, scored: bool = True
) -> Estimate:
    phase, sizes = stage.phase, network_sizes(plan, stage)
    sent = fmean(phase.layout(client).nbytes for client in phase.federation.clients)
    # Networks differ in pace by their budget.
    tiers = plan.allowances or [0] * len(phase.blueprints)
    groups = [[each for each in phase.members if tiers[each.index] == most] for most in set(tiers)]
    trials = [_Trial(phase, device, clients) for clients in groups]
    seconds = phase.rounds * plan.sampling_rate * sum(trial.training() for trial in trials)
    if scored:
        scorings, clients = math.ceil(phase.rounds / phase.eval_every), scoring_clients(phase)
        for trial in trials:
            tier = tiers[trial.client.index]
            seconds += scorings * trial.scoring([c for c in clients if tiers[c.index] == tier])
    return Estimate(
        phase.name,
        phase.rounds,
        model,
        round(fmean(size["parameters"] for size in sizes)),
        round(fmean(size["macs"] for size in sizes)),
        2 * sent * plan.clients_per_round,
        seconds,
        stage.checkpoint_name,
    )


class _Trial:
    """Times real tasks on a few of one client's training images, and throws the answers away."""

    def __init__(self, phase: Phase, device: torch.device, clients: Sequence[Client]) -> None:
        self.phase, self.worker = phase, Worker(device)
        self.clients = clients
        self.client = max(self.clients, key=lambda client: len(client.train))
        blueprint = phase.blueprints[self.client.index]
        self.settings = blueprint.settings
        one_epoch = self.settings.model_copy(update={"local_epochs": 1})
        self.inputs: dict[str, Any] = {
            "blueprint": replace(blueprint, settings=one_epoch),
            "pixels": phase.federation.images.pixels,
            "augmentation": phase.augmentation,
            "round": phase.rounds,  # past any warm-up
            "shared": blueprint.build().first_message(),
            "personal": None,
        }
        self.decoded = len(phase.federation.images.pixels.open())  # in a dry run, only a sample
        # This builds the network and compiles its kernels. A GPU warms up for each size of batch.
        warm_up = Train(client=self._with(2), **self.inputs)
        self.worker.perform(warm_up)
        self.learner = self.worker.learner_for(warm_up)
        self.tries = 1 if device.type == "cpu" else 2

    def training(self) -> float:
        """The seconds of a round that every client joins."""
        pace = self._training_pace
        return sum(pace(len(each.train) * self.settings.local_epochs) for each in self.clients)

    @cached_property
    def _training_pace(self) -> Pace:
        return self._pace(lambda images: Train(client=self._with(images), **self.inputs))

    def scoring(self, scored: Sequence[Client]) -> float:
        personalized, shares = self.phase.personalized, self.learner.has_global_model

        def score(train: int, val: int, personalize: bool) -> Score:
            return Score(client=self._with(train, val), personalize=personalize, **self.inputs)

        # A forward pass is several times quicker than a step, and so is its fixed part.
        predicting = self._pace(
            lambda images: score(2, images, personalize=not shares), SLOW_SECONDS / 4
        )
        if not personalized:
            return sum(predicting(len(each.val) + len(each.test)) for each in scored)
        adapting = self._fine_tuning(predicting) or self._pace(
            lambda images: score(images, 0, personalize=True)
        )
        images = sum(len(each.val) + (1 + shares) * len(each.test) for each in scored)
        return predicting.per_image * images + sum(adapting(len(each.train)) for each in scored)

    def _fine_tuning(self, predicting: Pace) -> Pace | None:
        """Adaptation needs no timing of its own if it takes the steps that training takes."""
        learner, epochs = self.learner, self.settings.adapt_epochs
        if type(learner).personalize is not Learner.personalize or isinstance(learner, MetaLearner):
            return None
        has_norms = any(isinstance(each, BATCH_NORMS) for each in learner.network.modules())
        refreshing = predicting.per_image * bool(
            has_norms and epochs and self.settings.refresh_norms
        )
        fixed, per_image = self._training_pace
        return Pace(fixed, epochs * per_image + refreshing)

    def _pace(self, task: Callable[[int], Train | Score], slow: float = SLOW_SECONDS) -> Pace:
        # Two batches make one step of a search.
        most = len(self.client.train)
        fewest = min(2 * self.settings.batch_size, most)
        return Pace.of(
            lambda images: self.worker.perform(task(images)), fewest, most, self.tries, slow
        )

    def _with(self, train: int, val: int = 0) -> Client:
        return _resized(self.client, self.decoded, train, val)


def _resized(client: Client, decoded: int, train: int, val: int = 0) -> Client:
    """With that many images, all from the first `decoded` of the pixel file."""
    held = Shard(client.train.rows % decoded, client.train.labels)
    shards = (held[np.arange(count) % len(held)] for count in (train, val, 0))
    return Client(client.index, client.id, *shards)
