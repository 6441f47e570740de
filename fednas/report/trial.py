"""One stored run, as a comparison sees it: a method, with its constants, on a seed."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from fednas.errors import FedNASError
from fednas.report.options import DEFAULTS, SWITCHES, ReportOptions
from fednas.store import stored
from fednas.store.identity import BY_CONTENT, computed_settings
from fednas.store.stored import StoredRun

RATES = ("lr", "retrain.lr")
CONTENT = "genotype_sha256"
NEEDED_SETTINGS = (
    *(f"{group}.name" for group in ("dataset", "partition", "mode", "baseline", "model", "search")),
    *("seed", "rounds", "retrain.rounds", "alpha_lr", "genotype", *RATES),
)
NEEDED_RESULTS = (
    *("status", "rounds", "selected_round", "val_accuracy", "test_accuracy", "clients", "classes"),
    *("model", "parameters", "macs", "seconds", "bytes_up", "bytes_down", "genotype"),
    *("selected_by", "data_sha256", "splits_sha256"),
)


@dataclass(frozen=True, eq=False)
class Trial:
    run: StoredRun
    settings: dict[str, Any]  # by dotted key
    options: ReportOptions = DEFAULTS

    @classmethod
    def of(cls, run: StoredRun, options: ReportOptions = DEFAULTS) -> Self:
        settings = computed_settings(run.config)
        for name, content, needed in (
            (stored.RESULTS, run.results, NEEDED_RESULTS),
            (stored.CONFIG, settings, NEEDED_SETTINGS),
        ):
            if missing := [key for key in needed if key not in content]:
                raise FedNASError(f"{run.folder / name} has no {missing[0]}. Restore the file.")
        return cls(run, settings, options)

    @property
    def results(self) -> dict[str, Any]:
        return self.run.results

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @property
    def diverged(self) -> bool:
        return self.results["status"] == "diverged"

    @property
    def personalized(self) -> bool:
        return self.settings["mode.name"] in ("personalized", "transfer")

    @property
    def picks_networks(self) -> bool:
        return any("budget_macs" in client for client in self.results["clients"])

    # These two follow `Plan`. The results cannot say: a search that diverges has no retraining.
    @property
    def searches(self) -> bool:
        has_alpha = self.settings["model.name"] == "supernet" and not self.picks_networks
        return has_alpha and not self._has_genotype

    @property
    def retrains(self) -> bool:
        derives = self.searches or self._has_genotype
        return derives and self.settings["mode.name"] != "personalized"

    @property
    def _has_genotype(self) -> bool:
        return bool(self.settings["genotype"]) or self.settings["baseline.name"] == "random"

    @property
    def rounds(self) -> tuple[int, ...]:
        return self._by_phase("rounds", "retrain.rounds")

    @property
    def rate_keys(self) -> tuple[str, ...]:
        """The learning rates that had an effect."""
        return self._used(*RATES)

    @property
    def rates(self) -> tuple[float, ...]:
        return self._by_phase(*RATES)

    def _by_phase(self, first: str, retraining: str) -> tuple[Any, ...]:
        return tuple(self.settings[key] for key in self._used(first, retraining))

    def _used(self, first: str, retraining: str) -> tuple[str, ...]:
        if not self.retrains:
            return (first,)
        return (first, retraining) if self.searches else (retraining,)

    @property
    def criterion(self) -> str:
        balanced = self.settings.get("select") == "balanced_accuracy"
        return "val_balanced_accuracy" if balanced else "val_accuracy"

    @cached_property
    def constants(self) -> dict[str, Any]:
        """The settings beside the learning rates that validation may choose."""
        tuned = self.options.tuned(self.settings)
        idle = (*RATES, *(() if self.searches else ("alpha_lr",)))
        return {key: value for key, value in tuned.items() if key not in idle}

    @cached_property
    def method_settings(self) -> dict[str, Any]:
        """What the runs of one method share. Files count by their content, wherever they lie."""
        rates = (key for key in RATES if key not in self.options.apart)
        apart = {"seed", *rates, *BY_CONTENT, *self.options.tuned(self.settings)}
        settings = {key: value for key, value in self.settings.items() if key not in apart}
        switches = (self.constants.keys() & SWITCHES) - set(self.options.tune)
        settings |= {key: bool(self.constants[key]) for key in sorted(switches)}
        if weights := self.results.get("pretrained_sha256"):
            settings["pretrained"] = weights[:8]
        if self.settings["genotype"]:
            given = self.results["genotype"] or self.client_genotypes
            settings[CONTENT] = hashlib.sha256(json.dumps(given).encode()).hexdigest()[:8]
        return settings

    @property
    def client_genotypes(self) -> dict[str, Any]:
        clients = self.results["clients"]
        return {each["id"]: each["genotype"] for each in clients if each.get("genotype")}

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """Empty if the file is lost: the tables can do without it."""
        try:
            return [row for row in self.run.metrics if {"phase", "round"} <= row.keys()]
        except FedNASError:
            return []

    def rows(self, final: bool) -> list[dict[str, Any]]:
        """Those of the phase that made the scored model, or those of what came before it."""
        return [row for row in self.metrics if (row["phase"] == self.last_phase) == final]

    @property
    def last_phase(self) -> str:
        return "retrain" if self.retrains else "search" if self.searches else "train"

    @cached_property
    def times(self) -> dict[tuple[str, int], dict[str, float]]:
        """Empty for a run of the first release, which kept none."""
        try:
            return self.run.times
        except FedNASError:
            return {}

    @cached_property
    def partition(self) -> tuple[list[str], list[str], np.ndarray] | None:
        try:
            clients, classes, counts = self.run.partition
        except FedNASError:
            return None
        return self.run.partition if counts.shape == (len(clients), len(classes)) else None
