"""What a run says before it trains: where, on what, for how long."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from fednas.config.settings import Settings
from fednas.console import console, duration, printable
from fednas.federation.drivers import device_name, each_of
from fednas.planning.plan import Plan

NAMES_SHOWN, LONGEST_NAME = 10, 30
LONG_SECONDS = 3 * 3600


def show_opening(plan: Plan, device: torch.device, folder: Path) -> None:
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
    settings, federation = plan.settings, plan.federation
    clients, (height, width) = federation.clients, plan.spec.image_size
    train, val, test = (sum(len(each.shards[split]) for each in clients) for split in range(3))
    test += len(federation.test)
    yield (
        "Data",
        f"{settings.dataset.name}: {train + val + test:,} images of {height}×{width} px "
        f"({train:,} training, {val:,} validation, {test:,} test)",
    )
    yield "Classes", _shortened(federation.images.classes)
    yield "Clients", _shortened([client.id for client in clients])
    models, rounds = [], []
    for phase, training in plan.trainings().items():
        name = "derived" if phase == "retrain" else settings.model.name
        shape = settings.retrain if phase == "retrain" else settings.model
        has_cells = name in ("supernet", "derived") and settings.in_darts
        if plan.budgets or (settings.uses_space and not settings.in_darts):
            name = f"a network of space={settings.space.name}"
        if plan.budgets:
            how = "search=evolution" if plan.evolves else f"search.pick={settings.search.pick}"
            name = f"{how}: {name}" + " for each budget" * (len(set(plan.allowances)) > 1)
        name += ", pretrained" * bool(plan.pretrained) + ", frozen" * settings.freeze_backbone
        models.append(name + f" (C={shape.channels} L={shape.cells})" * has_cells)
        epochs = f"{training.local_epochs} local epoch{'s' * (training.local_epochs > 1)}"
        rounds.append(f"{training.rounds:,} to {phase} ({epochs})")
    method = f"baseline={settings.baseline.name}, mode={settings.mode.name}"
    yield "Model", f"{', then '.join(models)}; {method}"
    yield "Rounds", f"{', then '.join(rounds)}; {plan.clients_per_round:,} of the clients in each"


def _shortened(names: Sequence[str]) -> str:
    shown = [
        name if len(name) <= LONGEST_NAME else f"{name[:LONGEST_NAME]}…"
        for name in names[:NAMES_SHOWN]
    ]
    more = f", and {len(names) - len(shown):,} more" if len(names) > len(shown) else ""
    return f"{len(names):,}: {', '.join(shown)}{more}"
