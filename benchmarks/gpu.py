"""The tables of `python -m benchmarks.step --device cuda`. A time is a median of wall times."""

import gc
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.step import DERIVED, DIGITS, LARGE, PAPER, Case, fast_step, plain_step, table
from fednas.data.augment import Augmentation
from fednas.data.images import Pixels, Shard
from fednas.data.splits import Client
from fednas.models.architecture import SearchNetwork
from fednas.models.spec import NetworkSpec
from fednas.on_device import with_gpu_index
from fednas.site import messages
from fednas.site.blueprint import Blueprint, LearnerSpec, SearchSpec
from fednas.site.drivers import device_name, software_versions
from fednas.site.storage import Holdings
from fednas.site.training import Train
from fednas.site.worker import Worker
from fednas.spaces.network import Network
from tests.models import plain

GLD23K = replace(LARGE, channels=16, cells=8, batch=32)
CASES = replace(PAPER, batch=64), GLD23K, DIGITS, replace(DERIVED, batch=64)
CLIENT_SIZES = 290, 225, 195, 177, 150  # typical of gld23k's clients
WARM_UPS, TIMINGS = 1, 3
COLUMNS = "Plain | Level 1"


def measure(work: Callable[[], object], timings: int = TIMINGS) -> tuple[float, float]:
    """Seconds, and the most megabytes that torch held."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(WARM_UPS + timings):
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return median(times[WARM_UPS:]), torch.cuda.max_memory_reserved() / 1e6


def steps(case: Case) -> list[tuple[float, float]]:
    return [
        measure(partial(build(replace(case, level=level)), case.batch))
        for level, build in enumerate((plain_step, fast_step))
    ]


class PlainSearchNetwork(SearchNetwork):
    def __init__(self, spec: NetworkSpec, channels: int, cells: int) -> None:
        super().__init__(spec, channels, cells)
        self.supernet = plain.Supernet(spec, channels, cells)  # type: ignore[assignment]


def round_seconds(case: Case, level: int, pixels: Pixels) -> float:
    """Five clients' tasks, with Lightning, batches, augmentation and the copies in and out."""
    name = f"{__name__}.PlainSearchNetwork" if level == 0 else "supernet"
    blueprint = Blueprint(
        spec=case.spec,
        network=Network(name=name, norm="batch", channels=case.channels, cells=case.cells),
        training=case.settings,
        method=LearnerSpec(target="fednas.learners.search.SearchLearner", search=SearchSpec()),
        augment=Augmentation(resized_crop=True, flip=True),
    )
    start, clients, tasks = blueprint.build().initial_shared(), {}, []
    payload = messages.packed(messages.as_arrays(start, start.layout))
    for index, size in enumerate(CLIENT_SIZES):
        shard = Shard(np.arange(size), np.arange(size) % case.spec.classes)
        clients[index] = Client(index, str(index), shard, shard, shard)
        task = Train(site=index, stage="search", round=1, blueprint=blueprint)
        tasks.append(messages.Message(task.model_dump_json().encode(), payload))
    worker = Worker(Holdings(pixels, clients, pixels.path.parent), torch.device(case.device))
    return measure(lambda: list(map(worker.perform, tasks)), timings=1)[0]


def main(device: str) -> None:
    torch.set_num_threads(1)
    torch.cuda.set_device(with_gpu_index(torch.device(device)))
    print(f"{device_name(torch.device(device))}, {software_versions(torch.device(device))}")
    found = {case: steps(replace(case, device=device)) for case in CASES}
    rates = (
        [case.label, *(f"{case.batch / s:,.0f} ({its[0][0] / s:.1f}×)" for s, _ in its)]
        for case, its in found.items()
    )
    table("Images per second", f"Step | {COLUMNS}", rates)
    peaks = ([case.label, *(f"{mb:,.0f}" for _, mb in its)] for case, its in found.items())
    table("Peak memory of a step, in MB", f"Step | {COLUMNS}", peaks)

    with TemporaryDirectory() as folder:
        path, shape = Path(folder, "noise.npy"), (max(CLIENT_SIZES), 3, GLD23K.side, GLD23K.side)
        np.save(path, np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
        case = replace(GLD23K, device=device)
        times = [round_seconds(case, level, Pixels(path, "")) for level in range(2)]
    row = [case.label, *(f"{each:.1f} ({times[0] / each:.1f}×)" for each in times)]
    table("Seconds for a round of five clients", f"Round | {COLUMNS}", [row])
