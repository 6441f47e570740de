"""What a run will cost, from real tasks on a few images of noise, timed on this machine."""

import math
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

from fednas.console import size
from fednas.data.images import Pixels, Shard
from fednas.data.splits import Client
from fednas.errors import OUT_OF_MEMORY, FedNASError
from fednas.federation.executors import resources
from fednas.federation.federated import Federated
from fednas.federation.stage import Load, Passes, Stage
from fednas.models.skeleton import Cell
from fednas.on_device import numbered, one_numpy_thread
from fednas.planning.plan import Plan
from fednas.seeding import seeded_torch, stream
from fednas.site.blueprint import Blueprint
from fednas.site.scoring import Score
from fednas.site.storage import Holdings
from fednas.site.worker import Worker

NOISE_IMAGES, PASSED_IMAGES = 64, 8
# Loading a pretrained network, and exporting it, take about so many times as long as building it.
BUILDS, BUILDS_PER_EXPORT = 3, 10
FEWEST_IMAGES = 16  # each half of a search's images then fills a vector of the fused kernels
ENOUGH_SECONDS = 0.3  # for one timing to stand out from the clock's noise
SLOW_SECONDS = 1.5  # beside which a task's fixed part is small, and a second timing is dear
# Copies of the weights. A client also has their gradients, and the server two sums in float64.
ON_CLIENT, ON_SERVER = 3, 8
FUSED_SHARE = 0.2  # of level 1's activations: less than level 2 was ever measured to keep


class Estimate(NamedTuple):
    stage: Stage
    bytes_per_round: float  # up and down together, without scoring
    seconds: float  # on one worker


def estimates(plan: Plan, device: torch.device) -> Iterator[Estimate]:
    for trained in plan.training_stages:
        _refuse_oversized(trained, device)
    pace = _Pace(device)
    shape = NOISE_IMAGES, plan.roster.channels, *plan.roster.image_size
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        np.save(path := Path(folder, "noise.npy"), stream(0).integers(256, size=shape, dtype="u1"))
        worker = Worker(Holdings(Pixels(path, ""), {}, Path(folder)), device)
        for stage in plan.stages:
            costs = [(0.0, 0.0)]
            for load in stage.loads():
                if isinstance(load, Passes):
                    costs.append((load.sent, pace.seconds(load)))
                elif load.times and load.sites:
                    costs.append(_cost(load, stage, worker))
            sent, seconds = np.sum(costs, 0)
            yield Estimate(stage, sent / max(1, stage.rounds), seconds)


class _Pace:
    """How quickly this machine does the work of `Passes`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._by_network: dict[str, tuple[float, float]] = {}

    def seconds(self, load: Passes) -> float:
        blueprint, pixels = load.blueprint, math.prod(load.blueprint.spec.image_size)
        # An architecture's first size and exit stand for its others.
        choices = (blueprint.network.genotype or {}).get("choices", {})
        name = choices.get("architecture", blueprint.key)
        if name not in self._by_network:
            self._by_network[name] = self._timed(blueprint)
        per_pixel, building = self._by_network[name]
        fixed = 0.0
        if load.operations and load.builds:
            fixed = building * (BUILDS + load.exports * BUILDS_PER_EXPORT)
        return load.images * pixels * per_pixel + load.operations * self._per_operation + fixed

    @torch.no_grad()
    def _timed(self, blueprint: Blueprint) -> tuple[float, float]:
        """Give the seconds for a pixel, and those for building the network."""
        started, spec = time.perf_counter(), blueprint.spec
        with seeded_torch(stream(0)):
            network = blueprint.new_network().to(self._device).eval()
            images = torch.randn(PASSED_IMAGES, spec.in_channels, *spec.image_size)
        building = time.perf_counter() - started
        images = images.to(self._device, memory_format=torch.channels_last)
        timings = timeit.repeat(lambda: network(images).cpu(), number=1, repeat=2)
        return min(timings) / PASSED_IMAGES / math.prod(spec.image_size), building

    @cached_property
    def _per_operation(self) -> float:
        matrix = stream(0).random((512, 512))
        with one_numpy_thread():
            return min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=3)) / 512**3


def _cost(load: Load, stage: Stage, worker: Worker) -> tuple[float, float]:
    """Bytes and seconds. The timed site is a small likeness of the load's mean one."""
    task: Any = load.request.task
    training, classes = task.blueprint.training, task.blueprint.spec.classes
    # The images that a task meets, by split.
    met = np.mean([np.minimum(each.sizes, task.max_images or math.inf) for each in load.sites], 0)
    if isinstance(task, Score):
        met *= task.personalize, 1, task.images != "val"
    else:
        met *= training.local_epochs, 0, 0
    one_epoch = training.model_copy(update={"local_epochs": 1})
    blueprint = task.blueprint.model_copy(update={"training": one_epoch})
    changes = {"blueprint": blueprint, "round": max(1, stage.rounds), "site_start": None}
    past_warm_up = task.model_copy(update=changes)
    message = load.request._replace(task=past_warm_up).message

    def work(images: int) -> int:
        counts = np.maximum(np.ceil(met * images / met.sum()), (2, 0, 0)).astype(int)
        shards = (Shard(np.arange(x) % NOISE_IMAGES, np.arange(x) % classes) for x in counts)
        worker.holdings.clients[task.site] = Client(0, "noise", *shards)
        return message.nbytes + worker.perform(message).nbytes

    sent, tasks = work(2), load.times * len(load.sites)  # it also builds and compiles the network
    seconds = _seconds(work, met.sum(), 2 * training.batch_size, worker.device.type != "cpu")
    return tasks * sent * (not isinstance(task, Score)), tasks * seconds


def _seconds(work: Callable[[int], Any], images: float, batches: int, warms_up: bool) -> float:
    """For that many images, on the line through two timings. A GPU warms up for each size."""

    def timed(count: int) -> float:
        seconds = []
        for _ in range(1 + warms_up):
            started = time.perf_counter()
            work(count)
            seconds.append(time.perf_counter() - started)
        return min(seconds)

    if (least := timed(FEWEST_IMAGES)) > SLOW_SECONDS:
        return least * images / FEWEST_IMAGES
    if least < ENOUGH_SECONDS:
        least = min(least, timed(FEWEST_IMAGES))
    count = max(min(batches, int(images)), 2 * FEWEST_IMAGES)
    while (most := timed(count)) < max(ENOUGH_SECONDS, 1.5 * least) and count < images:
        count *= 4
    per_image = max(0, most - least) / (count - FEWEST_IMAGES)
    return max(0, most - count * per_image) + images * per_image


def _refuse_oversized(stage: Federated, device: torch.device) -> None:
    """A real step might get this process killed. On the `meta` device, tensors take no memory."""
    blueprint, parameters, kept = stage.blueprints[0], 0, {}
    # A search takes its batches from half of a client's images.
    images = min(blueprint.training.batch_size, max(client.train for client in stage.members) // 2)
    shape, share = (max(2, images), blueprint.spec.in_channels, *blueprint.spec.image_size), 1.0

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        whole = tensor if tensor._base is None else tensor._base
        kept[id(whole)] = whole
        return tensor

    with suppress(Exception), seeded_torch(stream(0)):  # if it cannot be sized, its steps will tell
        with torch.device("meta"):
            network = blueprint.new_network()
        parameters = sum(weight.numel() for weight in network.parameters())
        if device.type == "cpu" and any(isinstance(each, Cell) for each in network.modules()):
            share = FUSED_SHARE
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            network(torch.empty(shape, device="meta"))
    activations = sum(x.nbytes for x in kept.values() if not isinstance(x, torch.nn.Parameter))
    client, server = 4 * ON_CLIENT * parameters + share * activations, 4 * ON_SERVER * parameters
    needs = [("memory", max(server, client * (device.type != "cuda")), resources.free_memory())]
    if (gpu := numbered(device)).type == "cuda":
        free = torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu)
        needs.append(("GPU memory", client, free))
    for kind, needed, free in needs:
        if needed > free:
            raise FedNASError(
                f"This run will not fit. Its {stage.name} phase has {parameters:,} parameters, and "
                f"needs at least {size(needed)} of {kind}; {size(free)} is free. {OUT_OF_MEMORY}"
            )
