"""What a run will cost, from real tasks on a few images of noise, timed on this machine."""

import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch

from fednas.data.images import Pixels, Shard
from fednas.data.splits import Client
from fednas.federation.federated import Federated
from fednas.federation.stage import Load, Stage
from fednas.planning.plan import Plan
from fednas.running.footprint import refuse_oversized
from fednas.seeding import stream
from fednas.site.messages import Probe, Score, Train, Work
from fednas.site.storage import Holdings
from fednas.site.worker import Worker

NOISE_IMAGES = 64
FEWEST_IMAGES = 16  # each half of a search's images then fills a vector of the fused kernels
ENOUGH_SECONDS = 0.3  # for one timing to stand out from the clock's noise
SLOW_SECONDS = 1.5  # beside which a task's fixed part is small, and a second timing is dear


class Estimate(NamedTuple):
    stage: Stage
    bytes_per_round: float  # up and down together, without scoring
    seconds: float  # on one worker


def estimates(plan: Plan, device: torch.device) -> Iterator[Estimate]:
    spec = plan.blueprints.spec
    for stage in plan.stages:
        if isinstance(stage, Federated):
            refuse_oversized(stage, device)
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path, shape = Path(folder, "noise.npy"), (NOISE_IMAGES, spec.in_channels, *spec.image_size)
        np.save(path, stream(0, "noise").integers(256, size=shape, dtype=np.uint8))
        worker = Worker(Holdings(Pixels(path, ""), {}, Path(folder)), device)
        for stage in plan.stages:
            costs = [
                _cost(load, stage, worker) for load in stage.loads() if load.times and load.sites
            ]
            sent, seconds = np.sum(costs, 0)
            yield Estimate(stage, sent / max(1, stage.rounds), seconds)


def _cost(load: Load, stage: Stage, worker: Worker) -> tuple[float, float]:
    """Bytes and seconds. The timed site is a small likeness of the load's mean one."""
    task = load.question.task
    assert isinstance(task, Work)
    training, spec = task.blueprint.training, task.blueprint.spec
    once = task.blueprint.model_copy(
        update={"training": training.model_copy(update={"local_epochs": 1})}
    )
    task = task.model_copy(
        update={"blueprint": once, "round": max(1, stage.rounds)}
    )  # past a warm-up
    sizes = np.mean([np.minimum(each.sizes, task.sample or math.inf) for each in load.sites], 0)
    if isinstance(task, Score):
        sizes *= task.personalize, 1, task.images != "val"
    else:
        sizes *= (
            (training.local_epochs, 0, 0) if isinstance(task, Train) else (1, bool(task.sample), 0)
        )
    message, sent = load.question._replace(task=task).message, []

    def work(images: int) -> None:
        counts = np.maximum(np.ceil(sizes * images / sizes.sum()), (2, 0, 0)).astype(int)
        shards = (Shard(np.arange(x) % NOISE_IMAGES, np.arange(x) % spec.classes) for x in counts)
        worker.holdings.clients[task.site] = Client(0, "noise", *shards)
        sent.append(message.nbytes + worker.perform(message).nbytes)

    work(2)  # builds the network, and compiles its kernels
    fixed, per_image = _pace(
        work, 2 * training.batch_size, sizes.sum(), worker.device.type != "cpu"
    )
    tasks = load.times * len(load.sites)
    return tasks * sent[0] * isinstance(task, Train | Probe), tasks * (
        fixed + per_image * sizes.sum()
    )


def _pace(
    work: Callable[[int], None], batches: int, most: float, warms_up: bool
) -> tuple[float, float]:
    """A task's fixed seconds, and those of each image. A GPU warms up for each size of batch."""

    def timed(images: int, tries: int = 1 + warms_up) -> float:
        started = time.perf_counter()
        work(images)
        seconds = time.perf_counter() - started
        return min(seconds, timed(images, tries - 1)) if tries > 1 else seconds

    if (least := timed(FEWEST_IMAGES)) > SLOW_SECONDS:
        return 0, least / FEWEST_IMAGES
    if least < ENOUGH_SECONDS:
        least = min(least, timed(FEWEST_IMAGES))
    images, enough = (
        max(min(batches, int(most)), 2 * FEWEST_IMAGES),
        max(ENOUGH_SECONDS, 1.5 * least),
    )
    while (seconds := timed(images)) < enough and images < most:
        images *= 4
    per_image = max(0, seconds - least) / (images - FEWEST_IMAGES)
    return max(0, seconds - images * per_image), per_image
