"""Released module paths keep working. This is the one table of where they went."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

PREFIX = "fednas."

# A package takes its modules along, unless they are listed themselves.
MOVED = {
    "combinations": "config.combinations",
    "data.cache": "data.files.cache",
    "data.decode": "data.files.decode",
    "data.download": "data.files.download",
    "data.gld23k_files": "data.files.gld23k_files",
    "data.image_files": "data.files.image_files",
    "data.progress": "data.files.progress",
    "data.spreadsheet": "data.files.spreadsheet",
    "data.tensors": "data.own_tensors",
    "estimate": "running.estimate",
    "experiment": "running.experiment",
    "findings": "running.conclusions",
    "genotypes": "planning.given_genotypes",
    "ledger": "running.ledger",
    "loading": "inference.loading",
    "models.cost": "spaces.cost",
    "models.fused": "models.levels.fused",
    "models.genotype": "spaces.genotype",
    "models.genotype_text": "spaces.genotype_text",
    "models.limits": "spaces.limits",
    "models.termwise": "models.levels.termwise",
    "models.wide": "models.levels.wide",
    "outputs.card": "inference.card",
    "outputs.checkpoint": "store.checkpoint",
    "outputs.classifier": "inference.classifier",
    "outputs.export": "inference.export",
    "outputs.export_onnx": "inference.export_onnx",
    "outputs.files": "store.files",
    "outputs.folder": "store.folder",
    "outputs.head_start": "store.head_start",
    "outputs.identity": "store.identity",
    "outputs.logger": "tracking.logger",
    "outputs.report": "report",
    "outputs.report.finding": "report.discovery",
    "outputs.report.table": "report.table_formats",
    "outputs.results": "store.results",
    "outputs.stored": "store.stored",
    "outputs.wandb_client": "tracking.wandb_client",
    "outputs.wandb_link": "tracking.wandb_link",
    "outputs.wandb_logger": "tracking.wandb_logger",
    "outputs.wandb_report": "tracking.wandb_report",
    "outputs.wandb_tracker": "tracking.wandb_tracker",
    "plan": "planning.plan",
    "preview": "running.preview",
    "provenance": "running.provenance",
    "replay": "inference.replay",
    "settings": "config.settings",
}
# These have no one successor. Their names are looked up in each of the modules given.
SPLIT = {"outputs": (), "outputs.console": ("console", "cli.summary", "running.round_bar")}
_RELEASED = {new: old for old, new in MOVED.items()}


def current_name(name: str) -> str:
    """Of a module, or of something in one."""
    return _translated(name, MOVED)


def released_name(name: str) -> str:
    """What a run's identity calls a class, wherever that lies today."""
    return _translated(name, _RELEASED)


def _translated(name: str, table: dict[str, str]) -> str:
    parts = name.removeprefix(PREFIX).split(".") if name.startswith(PREFIX) else []
    for length in range(len(parts), 0, -1):
        if (found := table.get(".".join(parts[:length]))) is not None:
            return PREFIX + ".".join([found, *parts[length:]])
    return name


class OldNames(MetaPathFinder, Loader):
    """An old path gives the very module that the new one does, so its classes are the same."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.startswith(PREFIX) and fullname.removeprefix(PREFIX) in SPLIT:
            return ModuleSpec(fullname, self, is_package=True)
        moved = current_name(fullname) != fullname and find_spec(current_name(fullname))
        return ModuleSpec(fullname, self) if moved else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if (parts := SPLIT.get(name.removeprefix(PREFIX))) is None:
            sys.modules[name] = import_module(current_name(name))
            return
        for part in parts:
            names: dict[str, Any] = vars(import_module(PREFIX + part))
            vars(module).update({key: names[key] for key in names if not key.startswith("__")})
