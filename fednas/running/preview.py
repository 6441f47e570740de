"""Telling the user what a run will take: in a dry run, before a long download, and as it starts."""

import gc
import logging
import math
from collections.abc import Iterator
from statistics import median

import numpy as np
import torch

from fednas.config.settings import Settings
from fednas.console import console, duration, printable, size
from fednas.data.reader import Forecast
from fednas.errors import FedNASError
from fednas.federation.executors import resources
from fednas.federation.executors.base import room
from fednas.federation.federated import Federated
from fednas.federation.roster import Member, Roster
from fednas.heartbeat import activity
from fednas.on_device import numbered
from fednas.planning.plan import Plan
from fednas.running.estimate import Estimate, estimates
from fednas.running.opening import show_time
from fednas.store.folder import RunFolder

LISTED_CLIENTS = 30
# Pixels met in all of a run's training. Below this, its own first rounds tell the time soon enough.
WORTH_TIMING = 10**8

log = logging.getLogger(__name__)


def show_dry_run(plan: Plan, device: torch.device, decoded: int) -> None:
    console.print("\nA dry run: nothing is trained.")
    if decoded < sum(each.counts.sum() for each in (*plan.roster.clients, *plan.roster.testers)):
        console.print(f"It decoded {decoded} of the images. The run itself checks them all.")
    console.print("", *_client_lines(plan.roster), "", sep="\n")
    _show_costs(plan, device)


def show_forecast(settings: Settings, forecast: Forecast, device: torch.device) -> None:
    console.print(
        f"dataset={settings.dataset.name} is not on this machine yet: about "
        f"{size(forecast.download_bytes)} to download, and {size(forecast.disk_bytes)} of disk."
    )
    if forecast.advice:
        console.print(forecast.advice)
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
    trained = (each for each in plan.stages if isinstance(each, Federated))
    epochs = sum(each.rounds * each.blueprints[0].training.local_epochs for each in trained)
    elsewhere = any(getattr(plan.settings.executor, key, None) for key in ("address", "device"))
    if (
        elsewhere
        or not plan.roster.simulated
        or images * epochs * math.prod(plan.roster.image_size) < WORTH_TIMING
    ):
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


def _timed(plan: Plan, device: torch.device) -> list[Estimate]:
    with activity(lambda: "Timing a few steps"):
        return list(estimates(plan, device))


def _show_time(plan: Plan, device: torch.device, seconds: float) -> None:
    workers = _workers(plan, device)
    show_time(
        plan.settings, seconds / workers, f"on {device}, with {workers} of the clients at a time"
    )


def _client_lines(roster: Roster) -> Iterator[str]:
    clients = roster.clients
    names = [printable(client.id) for client in clients[:LISTED_CLIENTS]]
    width = max(map(len, ["client", *names]))
    yield f"{'client':{width}}   train     val    test classes"
    for name, client in zip(names, clients, strict=False):
        counts = *client.sizes, np.count_nonzero(client.counts.sum(0))
        yield f"{name:{width}}" + "".join(f"{count:8,}" for count in counts)
    if len(clients) > LISTED_CLIENTS:
        yield f"and {len(clients) - LISTED_CLIENTS:,} more, all in partition.csv"
    sizes, central = [client.train for client in clients], sum(x.sizes[2] for x in roster.testers)
    yield (
        f"{len(clients):,} clients with {min(sizes):,} to {max(sizes):,} training images "
        f"(median {median(sizes):,.0f}) in {len(roster.classes)} classes"
        f"{f', and {central:,} central test images' if central else ''}."
    )


def _show_costs(plan: Plan, device: torch.device) -> None:
    found, guessed = _timed(plan, device), False
    for stage, sent, seconds in found:
        network = ""
        if isinstance(stage, Federated):
            stand_in = " (a random genotype stands in)" * guessed
            cost = stage.cost(0)
            network = f"{stage.summary}{stand_in}: {cost.parameters:,} parameters, {cost.macs:,} "
            network += f"multiply-accumulates an image\n{'':9}"
        guessed |= stage.chooses
        console.print(
            f"{stage.name:8} {network}{stage.rounds:,} rounds, {size(sent)} sent a round, "
            f"about {duration(seconds / _workers(plan, device))}"
        )
    _show_time(plan, device, sum(each.seconds for each in found))
    on_gpu = ""
    if device.type == "cuda":
        on_gpu = f" and {size(torch.cuda.max_memory_reserved(numbered(device)))} of its GPU"
    memory, free = size(resources.peak_memory()), size(resources.free_memory())
    console.print(f"Memory   about {memory}{on_gpu} for each worker; {free} is free")
    if plan.settings.privacy.private:
        console.print(f"Privacy  noise multiplier {plan.noise:.3g}")


def _workers(plan: Plan, device: torch.device) -> int:
    executor = plan.settings.executor
    if executor.name == "inline":
        return 1
    most = room(device, plan.settings.threads, plan.clients_per_round)
    wanted = executor.workers or max(
        1, min(most, resources.free_memory() // resources.peak_memory())
    )
    return min(wanted, plan.clients_per_round if executor.name == "dask" else most)
