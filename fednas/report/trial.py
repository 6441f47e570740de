"""One stored run, as a comparison sees it: a method, with its tuned settings, on a seed."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, Self

from fednas.errors import FedNASError
from fednas.store import stored
from fednas.store.identity import BY_CONTENT, checksum, computed_settings
from fednas.store.stored import StoredRun

PLAIN, BALANCED = "accuracy", "balanced_accuracy"  # the measures; scores are named after them
RATES = ("lr", "retrain.lr")
# A method's constants, which change neither what it is nor what it costs.
CONSTANTS = (
    *("adapt_lr", "alpha_lr", "min_lr", "momentum", "weight_decay", "clip", "proximal"),
    *("search.alpha_weight_decay", "search.cost_weight", "retrain.drop_path", *RATES),
)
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


def is_among(key: str, names: Iterable[str]) -> bool:
    """A group's name stands for all its keys."""
    return any(f"{key}.".startswith(f"{name}.") for name in names)


@dataclass(frozen=True, eq=False)
class Trial:
    run: StoredRun
    settings: dict[str, Any]  # by dotted key
    tuned: dict[str, Any]  # those that validation may choose
    tune: Sequence[str] = ()  # the keys that the reader added to those

    @classmethod
    def of(cls, run: StoredRun, tune: Sequence[str] = (), apart: Sequence[str] = ()) -> Self:
        settings = computed_settings(run.config)
        for name, content, needed in (
            (stored.RESULTS, run.results, NEEDED_RESULTS),
            (stored.CONFIG, settings, NEEDED_SETTINGS),
        ):
            if missing := [key for key in needed if key not in content]:
                raise FedNASError(f"{run.folder / name} has no {missing[0]}. Restore the file.")
        tuned = {
            key: value
            for key, value in settings.items()
            if is_among(key, tune) or (_is_constant(key, value) and not is_among(key, apart))
        }
        return cls(run, settings, tuned, tune)

    @cached_property
    def results(self) -> dict[str, Any]:
        """With the balanced forms of two scores that a run stores only for plain accuracy."""
        key = f"test_{BALANCED}"
        clients = sorted(each[key] for each in self.scores(BALANCED).values() if self.personalized)
        worst = clients[: math.ceil(len(clients) / 10)]
        status = self.run.results["status"]
        if status == "finished" and self.run.results["test_accuracy"] is None and self.unscored:
            status = "incomplete"
        return self.run.results | {
            "status": status,
            "test_balanced_worst_tenth": fmean(worst) if worst else None,
            f"optimistic_{key}": max((row[key] for row in self.tested if key in row), default=None),
        }

    @property
    def unscored(self) -> list[str]:
        """The ids of the sites that missed the scoring."""
        return self.run.results.get("unscored", [])

    @cached_property
    def clients(self) -> dict[str, dict[str, Any]]:
        """All that is known of each, by id."""
        sites = {site["id"]: site for site in self.run.results.get("sites") or ()}
        return {c["id"]: sites.get(c["id"], {}) | c for c in self.run.results["clients"]}

    def scores(self, measure: str) -> dict[str, dict[str, Any]]:
        """The clients that trained and were tested."""
        return {
            name: client
            for name, client in self.clients.items()
            if client.get(f"test_{measure}") is not None and not client.get("unseen")
        }

    @cached_property
    def budgets(self) -> dict[str, dict[str, float]]:
        """Each client's limits, by the name of the cost."""
        return {
            name: client.get("budget") or {"macs": client["budget_macs"]}
            for name, client in self.clients.items()
            if client.get("budget") or client.get("budget_macs")
        }

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @property
    def failed(self) -> bool:
        return self.results["status"] != "finished" or self.results["test_accuracy"] is None

    @property
    def measure(self) -> str:
        named = self.results["selected_by"], self.settings.get("select")
        return BALANCED if BALANCED in named else PLAIN

    @property
    def personalized(self) -> bool:
        return self.settings["mode.name"] in ("personalized", "transfer")

    @cached_property
    def natural(self) -> bool:
        """Whether the clients are the data's own sites, or parts of them."""
        partition = self.settings["partition.name"]
        numbered = list(self.clients) == list(map(str, range(len(self.clients))))
        stated = self.results.get("natural_clients", partition == "auto" and not numbered)
        return stated or partition in ("natural", "split")

    def site_of(self, client: str) -> str:
        return client.rpartition("-")[0] if self.settings["partition.name"] == "split" else client

    # The results cannot say this: a search that diverges has no retraining.
    @property
    def searches(self) -> bool:
        """Whether it trains an α."""
        picks = self.budgets or self.results.get("candidates") or "space.name" in self.settings
        return self.settings["model.name"] == "supernet" and not (picks or self._has_genotype)

    @property
    def retrains(self) -> bool:
        derives = self.searches or self._has_genotype
        return derives and self.settings["mode.name"] != "personalized"

    @property
    def _has_genotype(self) -> bool:
        return bool(self.settings["genotype"]) or self.settings["baseline.name"] == "random"

    def used(self, key: str) -> list[str]:
        """Of a key and its twin under `retrain`, those that had an effect."""
        return [key] * (self.searches or not self.retrains) + [f"retrain.{key}"] * self.retrains

    @cached_property
    def method_settings(self) -> dict[str, Any]:
        """What the runs of one method share. Files count by their content, wherever they lie."""
        apart = {"seed", *BY_CONTENT, *self.tuned}
        settings = {key: value for key, value in self.settings.items() if key not in apart}
        for key in ("alpha_lr", "proximal") if self.searches else ("proximal",):
            if key in self.tuned and key not in self.tune:  # at 0, each makes another method
                settings[key] = bool(self.tuned[key])
        if weights := self.results.get("pretrained_sha256"):
            settings["pretrained"] = weights[:8]
        if self.settings["genotype"]:
            own = [client.get("genotype") for client in self.clients.values()]
            settings[CONTENT] = checksum(json.dumps(self.results["genotype"] or own))
        return settings

    @cached_property
    def tested(self) -> list[dict[str, Any]]:
        """The scored rounds of the phase that made the model."""
        rows = self.metrics
        return [row for row in rows if row["phase"] == rows[-1]["phase"] and "test_accuracy" in row]

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return [row for row in self.optional("metrics") or () if {"phase", "round"} <= row.keys()]

    def optional(self, part: str) -> Any:
        """None if that file is lost: the tables can do without it."""
        try:
            return getattr(self.run, part)
        except FedNASError:
            return None


def _is_constant(key: str, value: Any) -> bool:
    if key.startswith(("baseline.", "server.")):
        return type(value) in (int, float) and not key.endswith(("_steps", "_epochs"))
    return key in CONSTANTS
