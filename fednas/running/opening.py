"""What a run says before it trains: where, on what, for how long."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from fednas.config.settings import Settings
from fednas.console import console, duration, printable
from fednas.errors import some_of
from fednas.federation.federated import Federated
from fednas.planning.plan import Plan
from fednas.site.drivers import device_name, each_of

LONGEST_NAME = 30
LONG_SECONDS = 3 * 3600

log = logging.getLogger(__name__)


def show_opening(plan: Plan, device: torch.device, folder: Path) -> None:
    settings = plan.settings
    if device.type == "cpu" and (settings.compile or settings.precision != "float32"):
        log.warning(
            "compile=true and precision=bfloat16 are for GPUs. On a CPU they are slower, "
            "except that a ResNet gains where the CPU has bfloat16 instructions."
        )
    for label, text in (("Device", _devices(plan, device)), *_facts(plan), ("Folder", str(folder))):
        console.print(f"{label:8} {printable(text)}")


def show_time(settings: Settings, seconds: float, detail: str) -> None:
    console.print(f"Time     about {duration(seconds)} {detail}")
    if seconds > LONG_SECONDS:
        console.print(f"{'':8} {settings.dataset.quicker()}")


def _devices(plan: Plan, device: torch.device) -> str:
    names = ", ".join(map(device_name, each_of(device)))
    elsewhere = getattr(plan.settings.executor, "device", None)
    return f"{device} ({names})" + (f"; the workers use {elsewhere}" if elsewhere else "")


def _facts(plan: Plan) -> Iterator[tuple[str, str]]:
    settings, roster, (height, width) = plan.settings, plan.roster, plan.roster.image_size
    train, val, test = sum(each.counts.sum(1) for each in (*roster.clients, *roster.testers))  # type: ignore[misc]
    yield (
        "Data",
        f"{settings.dataset.name}: {train + val + test:,} images of {height}×{width} px "
        f"({train:,} training, {val:,} validation, {test:,} test)",
    )
    yield "Classes", _shortened(roster.classes)
    yield "Clients", _shortened([client.id for client in roster.clients])
    models = ", then ".join(stage.summary for stage in plan.stages if stage.summary)
    yield "Model", f"{models}; baseline={settings.baseline.name}, mode={settings.mode.name}"
    rounds = []
    for stage in (each for each in plan.stages if isinstance(each, Federated)):
        epochs = stage.blueprints[0].training.local_epochs
        rounds.append(
            f"{stage.rounds:,} to {stage.name} ({epochs} local epoch{'s' * (epochs > 1)})"
        )
    yield "Rounds", f"{', then '.join(rounds)}; {plan.clients_per_round:,} of the clients in each"


def _shortened(names: Sequence[str]) -> str:
    shown = [x if len(x) <= LONGEST_NAME else f"{x[:LONGEST_NAME]}…" for x in names]
    return f"{len(names):,}: {some_of(shown)}"
