"""Print what a run will do before it trains: its device, data and model, and the expected cost.

A `Plan` holds a run's settings, its stages (phases, such as search and retrain), and its roster:
the clients with their image counts. The roster's "testers" hold the dataset's own test set.
A `Forecast` describes a dataset that has not been downloaded yet.
"""

import gc
import logging
import math
from collections.abc import Sequence
from statistics import median

import numpy as np
import torch
from rich.table import Table

from fednas.config.settings import Settings
from fednas.console import console, duration, printable, size
from fednas.data.reader import Forecast
from fednas.errors import FedNASError, some_of
from fednas.federation.executors import resources
from fednas.federation.executors.base import max_workers
from fednas.federation.federated import Federated
from fednas.federation.roster import Member, Roster
from fednas.heartbeat import activity
from fednas.on_device import with_gpu_index
from fednas.planning.plan import Plan
from fednas.running.estimate import TimeEstimate, estimate_stages
from fednas.site.drivers import device_name, single_devices
from fednas.store.folder import RunFolder

MAX_LISTED_CLIENTS = 30
MAX_NAME_LENGTH = 30
LONG_SECONDS = 3 * 3600  # a longer run suggests quicker settings
# A run that trains on fewer pixels in all is not timed: its first rounds show its pace soon enough.
MIN_PIXELS_TO_TIME = 10**8

log = logging.getLogger(__name__)


def show_opening(plan: Plan, device: torch.device, folder: RunFolder) -> None:
    """Print a run's first lines: its device, data, classes, clients, model, rounds and folder."""
    settings, roster = plan.settings, plan.roster
    if device.type == "cpu" and (settings.compile or settings.precision != "float32"):
        log.warning(
            "compile=true and precision=bfloat16 are for GPUs. On a CPU they are slower, "
            "except that a ResNet gains where the CPU has bfloat16 instructions."
        )
    devices = f"{device} ({', '.join(map(device_name, single_devices(device)))})"
    if worker_device := getattr(settings.executor, "device", None):
        devices += f"; the workers use {worker_device}"
    height, width = roster.image_size
    train, val, test = np.sum([site.sizes for site in (*roster.clients, *roster.testers)], 0)
    images = f"{train + val + test:,} images of {height}×{width} px"
    splits = f"{train:,} training, {val:,} validation, {test:,} test"
    models = ", then ".join(stage.summary for stage in plan.stages if stage.summary)
    rounds = ", then ".join(map(_describe_rounds, plan.training_stages))
    _print_row("Device", devices)
    _print_row("Data", f"{settings.dataset.name}: {images} ({splits})")
    _print_row("Classes", _count_and_list(roster.classes))
    _print_row("Clients", _count_and_list([client.id for client in roster.clients]))
    _print_row("Model", f"{models}; baseline={settings.baseline.name}, mode={settings.mode.name}")
    _print_row("Rounds", f"{rounds}; {plan.clients_per_round:,} of the clients in each")
    _print_row("Folder", str(folder.path))


def show_dry_run(plan: Plan, device: torch.device, decoded_images: int) -> None:
    """Print a table of each client's images, and the run's expected time, traffic and memory.

    Args:
        plan: The run that would be carried out.
        device: The device to time the work on.
        decoded_images: How many images the dry run has read, which may be only a sample.
    """
    clients, testers = plan.roster.clients, plan.roster.testers
    console.print("\nA dry run: nothing is trained.")
    if decoded_images < sum(site.counts.sum() for site in (*clients, *testers)):
        console.print(f"It decoded {decoded_images} of the images. The run itself checks them all.")
    table = Table("client", "train", "val", "test", "classes", box=None)
    for client in clients[:MAX_LISTED_CLIENTS]:
        counts = *client.sizes, np.count_nonzero(client.counts.sum(0))
        table.add_row(printable(client.id), *(f"{count:,}" for count in counts))
    console.print(table)
    sizes = [client.train for client in clients]
    summary = (
        f"partition.csv has all {len(clients):,} clients, with {min(sizes):,} to {max(sizes):,} "
        f"training images (median {median(sizes):,.0f}) in {len(plan.roster.classes)} classes."
    )
    if central_images := sum(tester.sizes[2] for tester in testers):
        summary += f" The dataset's own test set has {central_images:,} images."
    console.print(f"{summary}\n")
    _show_costs(plan, device)


def show_download(settings: Settings, forecast: Forecast) -> None:
    """Print how much the run's dataset will download, and how much disk it will take."""
    console.print(
        f"dataset={settings.dataset.name} is not on this machine yet: about "
        f"{size(forecast.download_bytes)} to download, and {size(forecast.disk_bytes)} of disk.\n"
        f"{forecast.advice}".rstrip()
    )


def show_forecast(settings: Settings, forecast: Forecast, device: torch.device) -> None:
    """Before a dataset is downloaded, print its size and the run's expected cost on `device`."""
    show_download(settings, forecast)
    if not settings.dry_run and settings.executor.reserves(device):
        return  # timing would take a GPU that admits one process, and the workers need it
    console.print("Timing a few steps to estimate the run itself:")
    _show_costs(_plan_without_data(settings, forecast), device)


def _plan_without_data(settings: Settings, forecast: Forecast) -> Plan:
    """Plan the run for made-up clients of equal size, since the real ones are not known yet."""
    client_count = getattr(settings.partition, "clients", None) or forecast.clients
    shares = 1 - settings.val_share - settings.test_share, settings.val_share, settings.test_share
    counts = np.zeros((3, forecast.classes), int)  # by split and class
    counts[:, 0] = np.ceil(np.array(shares) * forecast.images / client_count)
    clients = tuple(Member(index, str(index), counts) for index in range(client_count))
    roster = Roster(tuple(map(str, range(forecast.classes))), 3, settings.dataset.size, clients)

    # Genotypes and budgets that are given by client name would not match the made-up clients.
    if settings.mode.name == "transfer" and settings.genotype:
        settings = settings.model_copy(update={"genotype": "FedNAS_V1"})
    if isinstance(settings.search.budgets, dict):
        ids = [client.id for client in clients]
        budgets = dict(zip(ids, settings.search.budgets.values(), strict=False))
        search = settings.search.model_copy(update={"budgets": budgets})
        settings = settings.model_copy(update={"search": search})
    return Plan(settings, roster)


def show_time_ahead(plan: Plan, device: torch.device, folder: RunFolder) -> float:
    """Time a few steps, and print how long the rest of a large simulated run will take.

    Args:
        plan: The run that is starting or resuming.
        device: The device to time the work on.
        folder: The run's folder. Rounds that have a checkpoint there are not counted.

    Returns:
        The remaining seconds on one worker, or 0 if the run was not timed.
    """
    if not _is_worth_timing(plan):
        return 0
    if plan.settings.executor.reserves(device):
        return 0  # timing would take a GPU that admits one process, and the workers need it
    seconds = 0.0
    try:
        for estimate in _estimate_with_heartbeat(plan, device):
            rounds_done = folder.checkpoints(estimate.stage.folder).rounds_run()
            seconds += estimate.seconds * max(0, 1 - rounds_done / max(1, estimate.stage.rounds))
    except FedNASError as error:  # the run may still fit, for example with swap space
        log.warning("The run starts without an estimate. %s", error)
        return 0
    _show_time(plan, device, seconds)
    gc.collect()  # free the learners that were timed, so that the run has their memory
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return seconds


def _is_worth_timing(plan: Plan) -> bool:
    """Tell whether the run is large, and its clients work on this machine's own device."""
    executor = plan.settings.executor
    if getattr(executor, "address", None) or getattr(executor, "device", None):
        return False
    if not plan.roster.simulated:
        return False
    if plan.settings.among_backbones:  # pretrained networks are slow even without any training
        return True
    images_per_epoch = plan.sampling_rate * sum(client.train for client in plan.members)
    epochs = sum(
        stage.rounds * stage.blueprints[0].training.local_epochs for stage in plan.training_stages
    )
    return images_per_epoch * epochs * math.prod(plan.roster.image_size) >= MIN_PIXELS_TO_TIME


def _show_costs(plan: Plan, device: torch.device) -> None:
    """Time a few steps, and print each stage's cost, then the run's time, memory and DP noise."""
    estimates = _estimate_with_heartbeat(plan, device)
    stand_in_note = ""
    for stage, bytes_per_round, seconds in estimates:
        if stage.narrows:  # it only measures the candidate networks
            continue
        traffic = f"{size(bytes_per_round)} sent a round"
        expected = duration(seconds / _count_workers(plan, device))
        _print_row(stage.name, f"{stage.rounds:,} rounds, {traffic}, about {expected}")
        if isinstance(stage, Federated):
            _print_row("", f"{stage.summary}{stand_in_note}: {stage.cost(0)}")
        if stage.is_search:  # the later stages train a network that this search has yet to find
            stand_in = (
                "the largest network" if plan.settings.among_backbones else "a random genotype"
            )
            stand_in_note = f" ({stand_in} stands in)"
    _show_time(plan, device, sum(estimate.seconds for estimate in estimates))
    memory = size(resources.peak_memory())
    if device.type == "cuda":
        memory += f" and {size(torch.cuda.max_memory_reserved(with_gpu_index(device)))} of its GPU"
    _print_row("Memory", f"about {memory} for each worker; {size(resources.free_memory())} is free")
    if plan.settings.privacy.private:
        _print_row("Privacy", f"noise multiplier {plan.noise:.3g}")


def _estimate_with_heartbeat(plan: Plan, device: torch.device) -> list[TimeEstimate]:
    """Estimate each stage's cost. If that takes long, a log file gets a line now and then."""
    with activity(lambda: "Timing a few steps"):
        return list(estimate_stages(plan, device))


def _show_time(plan: Plan, device: torch.device, serial_seconds: float) -> None:
    """Print the run's expected time: `serial_seconds` on one worker, shared among all workers."""
    workers = _count_workers(plan, device)
    seconds = serial_seconds / workers
    at_once = f"with {workers} of the clients at a time"
    _print_row("Time", f"about {duration(seconds)} on {device}, {at_once}")
    if seconds > LONG_SECONDS:
        _print_row("", plan.settings.dataset.quick_run_advice())


def _count_workers(plan: Plan, device: torch.device) -> int:
    """Predict how many clients will work at once, from the executor, the cores and the memory."""
    executor = plan.settings.executor
    if executor.name == "inline":
        return 1
    max_busy = max_workers(device, plan.settings.threads, plan.clients_per_round)
    max_in_memory = resources.free_memory() // resources.peak_memory()
    workers = executor.workers or max(1, min(max_busy, max_in_memory))
    return min(workers, plan.clients_per_round if executor.name == "dask" else max_busy)


def _print_row(label: str, text: str) -> None:
    """Print a label in a column of its own, then the text with its control characters escaped."""
    console.print(f"{label:8} {printable(text)}")


def _describe_rounds(stage: Federated) -> str:
    """Describe a stage's length, as in "5 to search (1 local epoch)"."""
    epochs = stage.blueprints[0].training.local_epochs
    unit = "local epochs" if epochs > 1 else "local epoch"
    return f"{stage.rounds:,} to {stage.name} ({epochs} {unit})"


def _count_and_list(names: Sequence[str]) -> str:
    """Give the number of names and the first few, as in "3: cat, dog, fox". Long ones are cut."""
    shortened = [
        name if len(name) <= MAX_NAME_LENGTH else f"{name[:MAX_NAME_LENGTH]}…" for name in names
    ]
    return f"{len(names):,}: {some_of(shortened)}"
