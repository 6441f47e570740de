"""Telling the user what a run will take: in a dry run, and before a long download."""

import gc
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch

from fednas.config.settings import Settings
from fednas.console import console, duration, printable, size
from fednas.data.images import ImageSet, Pixels, Shard
from fednas.data.partition import Iid
from fednas.data.reader import Forecast
from fednas.data.splits import Federation, make_federation
from fednas.errors import FedNASError
from fednas.federation.executors import resources
from fednas.federation.executors.base import Workload
from fednas.heartbeat import activity
from fednas.on_device import numbered
from fednas.planning.plan import Plan
from fednas.running.estimate import Estimate, estimates
from fednas.running.opening import show_time
from fednas.seeding import stream
from fednas.store.folder import RunFolder

LISTED_CLIENTS = 30
TIMED_IMAGES = 64
# Pixels met in all of a run's training. Below this, its own first rounds tell the time soon enough.
WORTH_TIMING = 10**8

log = logging.getLogger(__name__)


def show_dry_run(plan: Plan, device: torch.device) -> None:
    console.print("\nA dry run: nothing is trained.")
    images = plan.federation.images
    if (decoded := len(images.pixels.open())) < sum(
        map(len, (images.train, images.val, images.test))
    ):
        console.print(f"It decoded {decoded} of the images. The run itself checks them all.")
    console.print()
    for line in _client_lines(plan.federation):
        console.print(line)
    console.print()
    _show_costs(plan, device)


def show_forecast(settings: Settings, forecast: Forecast, device: torch.device) -> None:
    console.print(
        f"dataset={settings.dataset.name} is not on this machine yet: about "
        f"{size(forecast.download_bytes)} to download, and {size(forecast.disk_bytes)} of disk."
    )
    if forecast.advice:
        console.print(forecast.advice)
    console.print("Timing a few steps to estimate the run itself:")
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        _show_costs(Plan(*_of_that_size(settings, forecast, Path(folder))), device)


def show_time_ahead(plan: Plan, device: torch.device, folder: RunFolder) -> bool:
    """For a large run whose clients work on this machine. Gives whether it is one."""
    images = plan.sampling_rate * sum(len(client.train) for client in plan.federation.clients)
    epochs = sum(each.rounds * each.local_epochs for each in plan.trainings().values())
    elsewhere = any(getattr(plan.settings.executor, key, None) for key in ("address", "device"))
    if elsewhere or images * epochs * math.prod(plan.spec.image_size) < WORTH_TIMING:
        return False
    try:
        phases, seconds = _timed(plan, device), 0.0
    except FedNASError as error:  # only the run itself can tell for certain, with swap space say
        log.warning("The run starts without an estimate. %s", error)
        return False
    for each in phases:
        done = folder.checkpoints(each.checkpoint_name).rounds_run()
        seconds += each.seconds * max(0, 1 - done / each.rounds)
    _show_time(plan, device, seconds, _workers(plan, device, resources.peak_memory()))
    gc.collect()  # the trial's learners, so that the run has their memory
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return True


def _timed(plan: Plan, device: torch.device) -> list[Estimate]:
    with activity(lambda: "Timing a few steps"):
        return estimates(plan, device)


def _show_time(plan: Plan, device: torch.device, seconds: float, workers: int) -> None:
    detail = f"on {device}, with {workers} of the clients at a time"
    show_time(plan.settings, seconds / workers, detail)


def _of_that_size(
    settings: Settings, forecast: Forecast, folder: Path
) -> tuple[Settings, Federation]:
    """Clients with noise for images. They are timed, and never trained on or scored."""
    shape, path = (TIMED_IMAGES, 3, *settings.dataset.size), folder / "noise.npy"
    np.save(path, stream(0, "noise").integers(256, size=shape, dtype=np.uint8))
    clients = getattr(settings.partition, "clients", None) or forecast.clients
    numbers = np.arange(max(forecast.images, 3 * clients))
    train = Shard(numbers % TIMED_IMAGES, numbers % forecast.classes)
    classes = tuple(map(str, range(forecast.classes)))
    images = ImageSet(Pixels(path, ""), classes, train, Shard.empty())
    evenly = Iid(clients=clients, min_images=1)
    if settings.mode.name == "transfer" and settings.genotype:  # that run's clients are not these
        settings = settings.model_copy(update={"genotype": "FedNAS_V1"})
    if isinstance(budgets := settings.search.budgets, dict):  # nor are those that it names
        search = settings.search.model_copy(update={"budgets": tuple(budgets.values())[:clients]})
        settings = settings.model_copy(update={"search": search})
    return settings, make_federation(images, evenly, 0, settings.mode.personalized)


def _client_lines(federation: Federation) -> Iterator[str]:
    clients, classes = federation.clients, len(federation.images.classes)
    names = [printable(client.id) for client in clients[:LISTED_CLIENTS]]
    width = max(map(len, ["client", *names]))
    yield f"{'client':{width}}   train     val    test classes"
    for name, client in zip(names, clients, strict=False):
        counts = *map(len, client.shards), np.count_nonzero(client.class_counts(classes))
        yield f"{name:{width}}" + "".join(f"{count:8,}" for count in counts)
    if len(clients) > LISTED_CLIENTS:
        yield f"and {len(clients) - LISTED_CLIENTS:,} more, all in partition.csv"
    sizes = [len(client.train) for client in clients]
    central = f", and {len(federation.test):,} central test images" if len(federation.test) else ""
    yield (
        f"{len(clients):,} clients with {min(sizes):,} to {max(sizes):,} training images "
        f"(median {median(sizes):,.0f}) in {classes} classes{central}."
    )


def _show_costs(plan: Plan, device: torch.device) -> None:
    settings, phases = plan.settings, _timed(plan, device)
    memory = resources.peak_memory()
    workers = _workers(plan, device, memory)
    for each in phases:
        network = (
            f"{each.model}: {each.parameters:,} parameters, "
            f"{each.macs:,} multiply-accumulates an image\n{'':9}"
        )
        console.print(
            f"{each.phase:8} {network * bool(each.model)}"
            f"{each.rounds:,} rounds, {size(each.bytes_per_round)} sent a round, "
            f"about {duration(each.seconds / workers)}"
        )
    _show_time(plan, device, sum(each.seconds for each in phases), workers)
    on_gpu = ""
    if device.type == "cuda":
        on_gpu = f" and {size(torch.cuda.max_memory_reserved(numbered(device)))} of its GPU"
    free = size(resources.free_memory())
    console.print(f"Memory   about {size(memory)}{on_gpu} for each worker; {free} is free")
    if settings.privacy.private:
        console.print(f"Privacy  noise multiplier {plan.noise:.3g}")


def _workers(plan: Plan, device: torch.device, memory: int) -> int:
    executor = plan.settings.executor
    if executor.name == "inline":
        return 1
    room = Workload(device, plan.settings.threads, plan.clients_per_round).room()
    wanted = executor.workers or min(room, max(1, resources.free_memory() // memory))
    return min(wanted, plan.clients_per_round if executor.name == "dask" else room)
