"""What a run says before it trains: where, on what, and for how long."""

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
from fednas.federation.executors.base import room
from fednas.federation.federated import Federated
from fednas.federation.roster import Member, Roster
from fednas.heartbeat import activity
from fednas.on_device import numbered
from fednas.planning.plan import Plan
from fednas.running.estimate import Estimate, estimates
from fednas.site.drivers import device_name, each_of
from fednas.store.folder import RunFolder

LISTED_CLIENTS = LONGEST_NAME = 30
LONG_SECONDS = 3 * 3600
# Pixels met in all of a run's training. Below this, its own first rounds tell the time soon enough.
WORTH_TIMING = 10**8

log = logging.getLogger(__name__)


def show_opening(plan: Plan, device: torch.device, folder: RunFolder) -> None:
    settings, roster, (height, width) = plan.settings, plan.roster, plan.roster.image_size
    if device.type == "cpu" and (settings.compile or settings.precision != "float32"):
        log.warning(
            "compile=true and precision=bfloat16 are for GPUs. On a CPU they are slower, "
            "except that a ResNet gains where the CPU has bfloat16 instructions."
        )
    elsewhere = getattr(settings.executor, "device", None)
    workers = f"; the workers use {elsewhere}" if elsewhere else ""
    train, val, test = np.sum([each.sizes for each in (*roster.clients, *roster.testers)], 0)
    images = f"{train + val + test:,} images of {height}×{width} px"
    splits = f"{train:,} training, {val:,} validation, {test:,} test"
    models = ", then ".join(stage.summary for stage in plan.stages if stage.summary)
    rounds = ", then ".join(map(_rounds_in_words, plan.training_stages))
    _say("Device", f"{device} ({', '.join(map(device_name, each_of(device)))}){workers}")
    _say("Data", f"{settings.dataset.name}: {images} ({splits})")
    _say("Classes", _listed(roster.classes))
    _say("Clients", _listed([client.id for client in roster.clients]))
    _say("Model", f"{models}; baseline={settings.baseline.name}, mode={settings.mode.name}")
    _say("Rounds", f"{rounds}; {plan.clients_per_round:,} of the clients in each")
    _say("Folder", str(folder.path))


def show_dry_run(plan: Plan, device: torch.device, decoded: int) -> None:
    clients, testers = plan.roster.clients, plan.roster.testers
    console.print("\nA dry run: nothing is trained.")
    if decoded < sum(each.counts.sum() for each in (*clients, *testers)):
        console.print(f"It decoded {decoded} of the images. The run itself checks them all.")
    table = Table("client", "train", "val", "test", "classes", box=None)
    for client in clients[:LISTED_CLIENTS]:
        counts = *client.sizes, np.count_nonzero(client.counts.sum(0))
        table.add_row(printable(client.id), *(f"{count:,}" for count in counts))
    console.print(table)
    sizes, central = [client.train for client in clients], sum(x.sizes[2] for x in testers)
    console.print(
        f"partition.csv has all {len(clients):,} clients, with {min(sizes):,} to {max(sizes):,} "
        f"training images (median {median(sizes):,.0f}) in {len(plan.roster.classes)} classes."
        f"{f' There are {central:,} central test images.' if central else ''}\n"
    )
    _show_costs(plan, device)


def show_download(settings: Settings, forecast: Forecast) -> None:
    console.print(
        f"dataset={settings.dataset.name} is not on this machine yet: about "
        f"{size(forecast.download_bytes)} to download, and {size(forecast.disk_bytes)} of disk.\n"
        f"{forecast.advice}".rstrip()
    )


def show_forecast(settings: Settings, forecast: Forecast, device: torch.device) -> None:
    """The costs of a run whose data is still to come. Equal clients stand in for its own."""
    show_download(settings, forecast)
    if not settings.dry_run and settings.executor.reserves(device):  # timing would take the GPU
        return
    console.print("Timing a few steps to estimate the run itself:")
    clients = getattr(settings.partition, "clients", None) or forecast.clients
    counts = np.zeros((3, forecast.classes), int)
    shares = 1 - settings.val_share - settings.test_share, settings.val_share, settings.test_share
    counts[:, 0] = np.ceil(np.array(shares) * forecast.images / clients)
    members = tuple(Member(index, str(index), counts) for index in range(clients))
    roster = Roster(tuple(map(str, range(forecast.classes))), 3, settings.dataset.size, members)
    if settings.mode.name == "transfer" and settings.genotype:  # that run's clients are not these
        settings = settings.model_copy(update={"genotype": "FedNAS_V1"})
    if isinstance(budgets := settings.search.budgets, dict):  # nor are those that it names
        named = dict(zip((each.id for each in members), budgets.values(), strict=False))
        search = settings.search.model_copy(update={"budgets": named})
        settings = settings.model_copy(update={"search": search})
    _show_costs(Plan(settings, roster), device)


def show_time_ahead(plan: Plan, device: torch.device, folder: RunFolder) -> float:
    """For a large run whose clients work on this machine. Gives its seconds on one worker, or 0."""
    images = plan.sampling_rate * sum(client.train for client in plan.members)
    epochs = sum(x.rounds * x.blueprints[0].training.local_epochs for x in plan.training_stages)
    is_small = images * epochs * math.prod(plan.roster.image_size) < WORTH_TIMING
    elsewhere = any(getattr(plan.settings.executor, key, None) for key in ("address", "device"))
    # A pretrained network takes long even on few images, and without any training.
    if (is_small and not plan.settings.among_backbones) or elsewhere or not plan.roster.simulated:
        return 0
    if plan.settings.executor.reserves(device):  # timing would take the GPU
        return 0
    seconds = 0.0
    try:
        for stage, _, its in _timed(plan, device):
            done = folder.checkpoints(stage.folder).rounds_run()
            seconds += its * max(0, 1 - done / max(1, stage.rounds))
    except FedNASError as error:  # only the run itself can tell for certain, with swap space say
        log.warning("The run starts without an estimate. %s", error)
        return 0
    _show_time(plan, device, seconds)
    gc.collect()  # the trial's learners, so that the run has their memory
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return seconds


def _show_costs(plan: Plan, device: torch.device) -> None:
    found, stand_in = _timed(plan, device), ""
    for stage, sent, seconds in (each for each in found if not each.stage.narrows):
        taken = duration(seconds / _workers(plan, device))
        _say(stage.name, f"{stage.rounds:,} rounds, {size(sent)} sent a round, about {taken}")
        if isinstance(stage, Federated):
            _say("", f"{stage.summary}{stand_in}: {stage.cost(0)}")
        which = "the largest network" if plan.settings.among_backbones else "a random genotype"
        stand_in = f" ({which} stands in)" if stage.chooses else stand_in
    _show_time(plan, device, sum(each.seconds for each in found))
    memory = size(resources.peak_memory())
    if device.type == "cuda":
        memory += f" and {size(torch.cuda.max_memory_reserved(numbered(device)))} of its GPU"
    _say("Memory", f"about {memory} for each worker; {size(resources.free_memory())} is free")
    if plan.settings.privacy.private:
        _say("Privacy", f"noise multiplier {plan.noise:.3g}")


def _timed(plan: Plan, device: torch.device) -> list[Estimate]:
    with activity(lambda: "Timing a few steps"):
        return list(estimates(plan, device))


def _show_time(plan: Plan, device: torch.device, seconds: float) -> None:
    workers = _workers(plan, device)
    at_once = f"with {workers} of the clients at a time"
    _say("Time", f"about {duration(seconds / workers)} on {device}, {at_once}")
    if seconds / workers > LONG_SECONDS:
        _say("", plan.settings.dataset.quicker())


def _workers(plan: Plan, device: torch.device) -> int:
    executor = plan.settings.executor
    if executor.name == "inline":
        return 1
    most = room(device, plan.settings.threads, plan.clients_per_round)
    fitting = min(most, resources.free_memory() // resources.peak_memory())
    wanted = executor.workers or max(1, fitting)
    return min(wanted, plan.clients_per_round if executor.name == "dask" else most)


def _say(label: str, text: str) -> None:
    console.print(f"{label:8} {printable(text)}")


def _rounds_in_words(stage: Federated) -> str:
    epochs = stage.blueprints[0].training.local_epochs
    return f"{stage.rounds:,} to {stage.name} ({epochs} local epoch{'s' * (epochs > 1)})"


def _listed(names: Sequence[str]) -> str:
    shown = [x if len(x) <= LONGEST_NAME else f"{x[:LONGEST_NAME]}…" for x in names]
    return f"{len(names):,}: {some_of(shown)}"
