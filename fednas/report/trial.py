"""A trial is one stored run as a report sees it: one method, at one set of settings, on one seed.

Settings are flat dictionaries with dotted keys, such as "retrain.lr". The tuned settings are the
hyperparameters among which a report picks the best by validation score. A client is one participant
of the federation, and α is the architecture weights that a DARTS search trains. A genotype
describes a network's architecture.
"""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, Literal, Self

from fednas.errors import FedNASError
from fednas.report.score_names import BALANCED, PLAIN, WORST_TENTH
from fednas.store import stored
from fednas.store.identity import BY_CONTENT, checksum, computed_settings
from fednas.store.stored import StoredRun

LEARNING_RATES = ("lr", "retrain.lr")
# These change neither what a method is nor what it costs, so they are tuned by default.
HYPERPARAMETERS = (
    *LEARNING_RATES,
    *("adapt_lr", "alpha_lr", "min_lr", "momentum", "weight_decay", "clip", "proximal"),
    *("search.alpha_weight_decay", "search.cost_weight", "retrain.drop_path"),
)
GENOTYPE_CHECKSUM = "genotype_sha256"  # stands in for a genotype's path in `method_settings`
NEEDED_SETTINGS = (
    *(f"{group}.name" for group in ("dataset", "partition", "mode", "baseline", "model", "search")),
    *("seed", "rounds", "retrain.rounds", "alpha_lr", "genotype", *LEARNING_RATES),
)
NEEDED_RESULTS = (
    *("status", "rounds", "selected_round", "val_accuracy", "test_accuracy", "clients", "classes"),
    *("model", "parameters", "macs", "seconds", "bytes_up", "bytes_down", "genotype"),
    *("selected_by", "data_sha256", "splits_sha256"),
)


def matches_any(key: str, names: Iterable[str]) -> bool:
    """Tell whether a dotted key is in `names` or under one, as "model.cells" is under "model"."""
    return any(f"{key}.".startswith(f"{name}.") for name in names)


@dataclass(frozen=True, eq=False)
class Trial:
    """A run that has ended, with its settings and what can be derived from its results."""

    run: StoredRun
    settings: dict[str, Any]  # all that affect the result
    tuned: dict[str, Any]  # the part of `settings` that validation may choose
    extra_tuned_keys: Sequence[str] = ()  # given by the user with --tune

    @classmethod
    def of(cls, run: StoredRun, tune: Sequence[str] = (), apart: Sequence[str] = ()) -> Self:
        """Read a run's settings and results, and raise FedNASError if either is incomplete.

        Args:
            run: The folder of a run that has ended.
            tune: Keys or groups of settings to count as tuned, beside the usual hyperparameters.
            apart: Hyperparameters not to count as tuned, so that each value is its own method.
        """
        settings = computed_settings(run.config)
        _require_keys(run, stored.RESULTS, run.results, NEEDED_RESULTS)
        _require_keys(run, stored.CONFIG, settings, NEEDED_SETTINGS)
        tuned = {}
        for key, value in settings.items():
            tuned_by_default = _is_hyperparameter(key, value) and not matches_any(key, apart)
            if tuned_by_default or matches_any(key, tune):
                tuned[key] = value
        return cls(run, settings, tuned, tune)

    @cached_property
    def results(self) -> dict[str, Any]:
        """The run's results.json, plus two balanced scores that it stores only for plain accuracy.

        The status becomes "incomplete" if sites missed the scoring, so that no pooled score exists.
        """
        status = self.run.results["status"]
        if status == "finished" and self.run.results["test_accuracy"] is None and self.unscored:
            status = "incomplete"

        key = f"test_{BALANCED}"
        clients = self.scored_clients(BALANCED).values() if self.personalized else ()
        client_scores = sorted(client[key] for client in clients)
        worst_tenth = client_scores[: math.ceil(len(client_scores) / 10)]
        round_scores = [row[key] for row in self.tested_rounds if key in row]
        return self.run.results | {
            "status": status,
            WORST_TENTH[BALANCED]: fmean(worst_tenth) if worst_tenth else None,
            f"optimistic_{key}": max(round_scores, default=None),
        }

    @property
    def unscored(self) -> list[str]:
        """The ids of the sites that did not answer when the model was scored."""
        return self.run.results.get("unscored", [])

    @cached_property
    def clients(self) -> dict[str, dict[str, Any]]:
        """Each client's entries under "clients" and "sites" in results.json, merged, by its id."""
        sites = {site["id"]: site for site in self.run.results.get("sites") or ()}
        return {
            client["id"]: sites.get(client["id"], {}) | client
            for client in self.run.results["clients"]
        }

    def scored_clients(self, measure: str) -> dict[str, dict[str, Any]]:
        """Return the results of the clients that took part in training and have a test score.

        Args:
            measure: The kind of score that they must have, `PLAIN` or `BALANCED` accuracy.
        """
        return {
            client_id: client
            for client_id, client in self.clients.items()
            if client.get(f"test_{measure}") is not None and not client.get("unseen")
        }

    @cached_property
    def budgets(self) -> dict[str, dict[str, float]]:
        """The limits on each client's network, by client id and then by cost, such as "macs"."""
        return {
            client_id: client.get("budget") or {"macs": client["budget_macs"]}
            for client_id, client in self.clients.items()
            if client.get("budget") or client.get("budget_macs")
        }

    @property
    def seed(self) -> int:
        """The run's random seed."""
        return self.settings["seed"]

    @property
    def failed(self) -> bool:
        """Whether the run did not finish, or has no test accuracy."""
        return self.results["status"] != "finished" or self.results["test_accuracy"] is None

    @property
    def measure(self) -> str:
        """The kind of accuracy that the run aims at: `BALANCED` if it selects by that."""
        selectors = self.results["selected_by"], self.settings.get("select")
        return BALANCED if BALANCED in selectors else PLAIN

    @property
    def personalized(self) -> bool:
        """Whether each client ends with a model of its own, and not all with one global model."""
        return self.settings["mode.name"] in ("personalized", "transfer")

    @property
    def federates(self) -> bool:
        """Whether clients learn from each other, as they do under every method but "local"."""
        return self.settings["baseline.name"] != "local"

    @cached_property
    def has_natural_clients(self) -> bool:
        """Whether the clients are the data's own sites or parts of them, and no random division."""
        partition = self.settings["partition.name"]
        if partition in ("natural", "split"):
            return True
        # Older runs do not say. Under "auto", simulated clients are named 0, 1, 2 and so on.
        is_numbered = list(self.clients) == list(map(str, range(len(self.clients))))
        return self.results.get("natural_clients", partition == "auto" and not is_numbered)

    def site_of(self, client_id: str) -> str:
        """Name the site of a client. partition=split makes "north-1" and "north-2" of "north"."""
        if self.settings["partition.name"] == "split":
            return client_id.rpartition("-")[0]
        return client_id

    @property
    def trains_alpha(self) -> bool:
        """Whether the run is a DARTS search, which trains α in a supernet."""
        picks_among_candidates = (
            self.budgets or self.results.get("candidates") or "space.name" in self.settings
        )
        is_supernet = self.settings["model.name"] == "supernet"
        return is_supernet and not (picks_among_candidates or self._starts_from_genotype)

    @property
    def retrains(self) -> bool:
        """Whether the run is set to train a network built from a genotype, by the `retrain` keys.

        The results cannot tell this, since a search that diverges never reaches its retraining.
        """
        has_genotype = self.trains_alpha or self._starts_from_genotype
        return has_genotype and self.settings["mode.name"] != "personalized"

    @property
    def scores_supernet(self) -> bool:
        """Whether the scores are the supernet's own, because no retraining follows the search."""
        return self.trains_alpha and not self.retrains

    @property
    def _starts_from_genotype(self) -> bool:
        """Whether the architecture was given or drawn at random, so that there is no search."""
        return bool(self.settings["genotype"]) or self.settings["baseline.name"] == "random"

    def effective_keys(self, key: str) -> list[str]:
        """List which of `key` and `retrain.key` affected the run, for a key such as "lr"."""
        keys = []
        if self.trains_alpha or not self.retrains:
            keys.append(key)
        if self.retrains:
            keys.append(f"retrain.{key}")
        return keys

    @cached_property
    def method_settings(self) -> dict[str, Any]:
        """The settings that all runs of one method share: all but the seed and the tuned ones.

        Paths are left out. Pretrained weights and genotypes count by their checksums instead.
        """
        ignored = {"seed", *BY_CONTENT, *self.tuned}
        settings = {key: value for key, value in self.settings.items() if key not in ignored}
        # Whether one of these is 0 tells two methods apart, though its size is tuned.
        switches = ("alpha_lr", "proximal") if self.trains_alpha else ("proximal",)
        for key in switches:
            if key in self.tuned and key not in self.extra_tuned_keys:
                settings[key] = bool(self.tuned[key])
        if weights_sha256 := self.results.get("pretrained_sha256"):
            settings["pretrained"] = weights_sha256[:8]
        if self.settings["genotype"]:
            client_genotypes = [client.get("genotype") for client in self.clients.values()]
            content = self.results["genotype"] or client_genotypes
            settings[GENOTYPE_CHECKSUM] = checksum(json.dumps(content))
        return settings

    @cached_property
    def tested_rounds(self) -> list[dict[str, Any]]:
        """The rows of metrics.csv that belong to the last phase and have a test accuracy."""
        rows = self.metrics
        return [row for row in rows if row["phase"] == rows[-1]["phase"] and "test_accuracy" in row]

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.csv, one for each phase and round. Empty if the file is lost."""
        rows = self.read_optional("metrics") or ()
        return [row for row in rows if "phase" in row and "round" in row]

    def read_optional(self, name: Literal["metrics", "times", "partition"]) -> Any:
        """Read the run's CSV file of that name, or return None if it is missing or damaged."""
        try:
            return getattr(self.run, name)
        except FedNASError:
            return None


def _require_keys(run: StoredRun, file: str, content: dict[str, Any], keys: Sequence[str]) -> None:
    """Raise FedNASError if `content`, read from the run's file of that name, lacks a key."""
    for key in keys:
        if key not in content:
            raise FedNASError(f"{run.folder / file} has no {key}. Restore the file.")


def _is_hyperparameter(key: str, value: Any) -> bool:
    """Tell whether a setting is tuned by default. Counts of steps are not, as they change cost."""
    if key.startswith(("baseline.", "server.")):
        return type(value) in (int, float) and not key.endswith(("_steps", "_epochs"))
    return key in HYPERPARAMETERS
