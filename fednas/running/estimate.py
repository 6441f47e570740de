"""Estimate a run's time and traffic, by timing its work on a few images of random noise.

A run's `Plan` lists its stages, which users call phases. Each stage announces its work as:

- a `Load`: a training or scoring task, the clients that get it, and how often. The task is really
  performed on a small made-up client, and its time is extrapolated.
- `Passes`: a number of images that go forward through a network, plus some linear algebra.

A `Blueprint` describes a client's network and how it is trained. A `Worker` performs tasks.
"""

import math
import time
import timeit
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

from fednas.data.images import Pixels, Shard
from fednas.data.splits import Client
from fednas.federation.stage import Load, Passes, Stage
from fednas.on_device import one_numpy_thread
from fednas.planning.plan import Plan
from fednas.running.memory_check import refuse_oversized
from fednas.seeding import seeded_torch, stream
from fednas.site.blueprint import Blueprint
from fednas.site.scoring import Score
from fednas.site.storage import Holdings
from fednas.site.worker import Worker

NOISE_IMAGES = 64
FORWARD_BATCH_SIZE = 8
# Loading a pretrained network, and exporting it, take about this many times as long as building it.
BUILDS_PER_LOAD = 3
BUILDS_PER_EXPORT = 10
FEWEST_IMAGES = 16  # each half of a search's images then fills a vector of the fused kernels
ENOUGH_SECONDS = 0.3  # for one timing to stand out from the clock's noise
SLOW_SECONDS = 1.5  # above this, a task's fixed overhead is negligible, so one timing is enough


class TimeEstimate(NamedTuple):
    """The expected cost of one stage."""

    stage: Stage
    bytes_per_round: float  # up and down together, without scoring
    seconds: float  # for all rounds, on one worker


def estimate_stages(plan: Plan, device: torch.device) -> Iterator[TimeEstimate]:
    """Yield the expected traffic and time of each stage of a run, in order.

    Args:
        plan: The run's settings, clients and stages.
        device: The device to time the work on.

    Raises:
        FedNASError: If a stage cannot fit in memory.
    """
    for training_stage in plan.training_stages:
        refuse_oversized(training_stage, device)
    timer = _PassTimer(device)
    shape = NOISE_IMAGES, plan.roster.channels, *plan.roster.image_size
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        noise_file = Path(folder, "noise.npy")
        np.save(noise_file, stream(0).integers(256, size=shape, dtype="u1"))
        worker = Worker(Holdings(Pixels(noise_file, ""), {}, Path(folder)), device)
        for stage in plan.stages:
            costs = [(0.0, 0.0)]
            for load in stage.loads():
                if isinstance(load, Passes):
                    costs.append((load.sent, timer.estimate_seconds(load)))
                elif load.times and load.sites:
                    costs.append(_estimate_load(load, stage, worker))
            sent_bytes, seconds = np.sum(costs, 0)
            yield TimeEstimate(stage, sent_bytes / max(1, stage.rounds), seconds)


class _PassTimer:
    """Estimates the time of `Passes` on a device. It times each architecture only once."""

    def __init__(self, device: torch.device) -> None:
        """Start without any timing. Networks will be timed on `device`."""
        self._device = device
        self._timings: dict[str, tuple[float, float]] = {}

    def estimate_seconds(self, passes: Passes) -> float:
        """Add up the time of the forward passes, the linear algebra, and loading and exporting."""
        blueprint = passes.blueprint
        # The first input size and depth that is timed stands for all others of its architecture.
        choices = (blueprint.network.genotype or {}).get("choices", {})
        architecture = choices.get("architecture", blueprint.key)
        if architecture not in self._timings:
            self._timings[architecture] = self._time_network(blueprint)
        seconds_per_pixel, build_seconds = self._timings[architecture]

        seconds = passes.images * math.prod(blueprint.spec.image_size) * seconds_per_pixel
        seconds += passes.operations * self._seconds_per_multiply_add
        if passes.operations and passes.builds:
            seconds += build_seconds * (BUILDS_PER_LOAD + passes.exports * BUILDS_PER_EXPORT)
        return seconds

    @torch.no_grad()
    def _time_network(self, blueprint: Blueprint) -> tuple[float, float]:
        """Return a network's seconds per input pixel in a forward pass, and to build it."""
        spec = blueprint.spec
        started = time.perf_counter()
        with seeded_torch(stream(0)):
            network = blueprint.new_network().to(self._device).eval()
            images = torch.randn(FORWARD_BATCH_SIZE, spec.in_channels, *spec.image_size)
        build_seconds = time.perf_counter() - started
        images = images.to(self._device, memory_format=torch.channels_last)
        timings = timeit.repeat(lambda: network(images).cpu(), number=1, repeat=2)
        return min(timings) / FORWARD_BATCH_SIZE / math.prod(spec.image_size), build_seconds

    @cached_property
    def _seconds_per_multiply_add(self) -> float:
        """The time of one multiply-add in a NumPy matrix product on one thread."""
        matrix = stream(0).random((512, 512))
        with one_numpy_thread():
            return min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=3)) / 512**3


def _estimate_load(load: Load, stage: Stage, worker: Worker) -> tuple[float, float]:
    """Return the bytes and the seconds of all of a load's tasks. Scoring counts as 0 bytes.

    Args:
        load: The task, the clients that get it, and how often each does.
        stage: The stage that the task belongs to.
        worker: Performs the task on a made-up client, a scaled-down copy of the average one.
    """
    task: Any = load.request.task
    training = task.blueprint.training
    classes = task.blueprint.spec.classes
    images_by_split = _count_task_images(load)

    # The last round is timed, because a search's warm-up rounds are cheaper.
    one_epoch = training.model_copy(update={"local_epochs": 1})
    blueprint = task.blueprint.model_copy(update={"training": one_epoch})
    changes = {"blueprint": blueprint, "round": max(1, stage.rounds), "site_start": None}
    message = load.request._replace(task=task.model_copy(update=changes)).message

    def perform(images: int) -> int:
        """Perform the task on a client with about this many images. Return the bytes sent."""
        scaled = np.ceil(images_by_split * images / images_by_split.sum())
        counts = np.maximum(scaled, (2, 0, 0)).astype(int)
        shards = (Shard(np.arange(n) % NOISE_IMAGES, np.arange(n) % classes) for n in counts)
        worker.holdings.clients[task.site] = Client(0, "noise", *shards)
        return message.nbytes + worker.perform(message).nbytes

    task_bytes = perform(2)  # this also builds and compiles the network, before any timing
    warms_up = worker.device.type != "cpu"
    seconds = _extrapolate(perform, images_by_split.sum(), 2 * training.batch_size, warms_up)
    tasks = load.times * len(load.sites)
    if isinstance(task, Score):
        return 0.0, tasks * seconds
    return tasks * task_bytes, tasks * seconds


def _count_task_images(load: Load) -> np.ndarray:
    """Count the training, validation and test images that the load's task processes.

    The counts are means over the load's clients, and an image counts once for each epoch.
    """
    task: Any = load.request.task
    sizes = [np.minimum(client.sizes, task.max_images or math.inf) for client in load.sites]
    train, val, test = np.mean(sizes, 0)
    if isinstance(task, Score):
        return np.array(
            [train if task.personalize else 0, val, 0 if task.images == "val" else test]
        )
    return np.array([train * task.blueprint.training.local_epochs, 0, 0])


def _extrapolate(
    perform: Callable[[int], Any], images: float, trial_images: int, warms_up: bool
) -> float:
    """Estimate the seconds of `perform(images)` from a straight line through two smaller timings.

    Args:
        perform: Does the work on a given number of images.
        images: The number of images to estimate the time for.
        trial_images: The first size to try for the larger timing. It grows until that timing
            clearly exceeds the smaller one.
        warms_up: Whether to run each size twice and take the quicker run, as a GPU needs.
    """

    def measure(count: int) -> float:
        seconds = []
        for _ in range(2 if warms_up else 1):
            started = time.perf_counter()
            perform(count)
            seconds.append(time.perf_counter() - started)
        return min(seconds)

    small_seconds = measure(FEWEST_IMAGES)
    if small_seconds > SLOW_SECONDS:
        return small_seconds * images / FEWEST_IMAGES
    if small_seconds < ENOUGH_SECONDS:
        small_seconds = min(small_seconds, measure(FEWEST_IMAGES))

    large_count = max(min(trial_images, int(images)), 2 * FEWEST_IMAGES)
    large_seconds = measure(large_count)
    while large_seconds < max(ENOUGH_SECONDS, 1.5 * small_seconds) and large_count < images:
        large_count *= 4
        large_seconds = measure(large_count)
    seconds_per_image = max(0, large_seconds - small_seconds) / (large_count - FEWEST_IMAGES)
    overhead = max(0, large_seconds - large_count * seconds_per_image)
    return overhead + images * seconds_per_image
