"""What a W&B run holds: curves, the summary, the clients, pictures and the genotype."""

import json
import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fednas.report import costs
from fednas.report.comparison import compare
from fednas.report.trial import Trial
from fednas.spaces import genotype_text
from fednas.store import stored
from fednas.store.stored import StoredRun
from fednas.tracking import wandb_client
from fednas.tracking.logger import Tracker

# The last phase's scores once more, under one name, so that all methods share a panel.
TESTED = "tested"
TESTED_SCORES = ("round", "val_accuracy", "test_accuracy")
SPENT = "spent"  # the test scores by what they cost
PICTURES = ("partition", "cells", "alpha", "confusion", "calibration")

log = logging.getLogger(__name__)


@contextmanager
def only_a_warning(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("%s: %s", what, error)


class WandbTracker(Tracker):
    def __init__(self, run: Any, folder: Path, mode: str) -> None:
        self.run, self.folder, self.mode = run, folder, mode
        self.sent: dict[str, int] = {}  # the last round, by phase
        self.failed = self.diverged = False

    def log_round(self, phase: str, row: Mapping[str, Any]) -> None:
        if self.failed:
            return
        self.failed = True  # unless the block gets to its end
        with only_a_warning("W&B gets no more rounds, though metrics.csv does"):
            self._catch_up()
            self._send(phase, row)
            self.failed = False

    def _catch_up(self) -> None:
        """Send the rounds before a break, unless the service has them. Offline starts empty."""
        if not self.sent:
            self._define_axis(TESTED)
            for row in StoredRun(self.folder).metrics:
                self._send(row["phase"], row)

    def _define_axis(self, prefix: str) -> None:
        self.run.define_metric(f"{prefix}/round", hidden=True)
        self.run.define_metric(f"{prefix}/*", step_metric=f"{prefix}/round")

    def _send(self, phase: str, row: Mapping[str, Any]) -> None:
        if phase not in self.sent:
            self._define_axis(phase)
            self.sent[phase] = self.run.summary.get(f"{phase}/round", 0) if self.run.resumed else 0
        if row["round"] <= self.sent[phase]:
            return
        values = {f"{phase}/{name}": value for name, value in _numbers(row).items()}
        if left_out := row.get("left_out"):
            values[f"{phase}/left_out"] = len(json.loads(left_out))
        if "test_accuracy" in row and (phase != "search" or self.mode == "personalized"):
            values |= {f"{TESTED}/{name}": row[name] for name in TESTED_SCORES}
        self.run.log(values)
        self.sent[phase] = row["round"]

    def log_result(self, run: StoredRun) -> None:
        results = run.results
        self.diverged = results["status"] == "diverged"
        with only_a_warning("W&B did not get all of the result"):
            self._catch_up()
            words = {name: results[name] for name in ("status", "model", "state_sha256")}
            self.run.summary.update(_numbers(results) | words)
            self.run.log({"clients": _clients_table(results["clients"])})
            if results["genotype"]:
                self._log_genotype(run)
            self._log_costs(Trial.of(run))
            self._log_pictures(run)

    def _log_costs(self, trial: Trial) -> None:
        by_round: dict[int, dict[str, float]] = {}
        for cost in costs.COSTS:
            for spent, row in costs.spending(trial, cost):
                values = {f"{SPENT}/test_accuracy": row["test_accuracy"]}
                by_round.setdefault(row["round"], values)[f"{SPENT}/{cost.key}"] = spent
        for _, values in sorted(by_round.items()):
            self.run.log(values)

    def _log_genotype(self, run: StoredRun) -> None:
        # A copy beside the W&B run, which can then be synced later, whatever happens to the folder.
        copy = shutil.copy(run.folder / stored.GENOTYPE, self.run.dir)
        artifact = wandb_client.client().Artifact(f"genotype-{self.run.id}", type="genotype")
        artifact.add_file(copy, policy="immutable", skip_cache=True)
        self.run.log_artifact(artifact)

    def _log_pictures(self, run: StoredRun) -> None:
        from fednas.report.figures import cells, clients, errors, search, style  # slow to import

        (alone,), pictures = compare([run]), {}
        with style.paper_style(), TemporaryDirectory() as folder:
            charts = [draw(alone.first) for draw in (clients.heat_map, cells.drawing, search.alpha)]
            for chart in filter(
                None, (*charts, errors.confusion(alone), errors.calibration(alone))
            ):
                path = Path(folder, f"{chart.name}.png")
                chart.save(path)
                pictures[chart.name] = wandb_client.client().Image(path, caption=chart.caption)
            self.run.log(pictures)


def _numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if isinstance(value, int | float)}


def _clients_table(clients: list[dict[str, Any]]) -> Any:
    def cell(client: Mapping[str, Any], column: str) -> Any:
        value = client.get(column)
        return str(genotype_text.from_json(value)) if column == "genotype" and value else value

    columns = list(dict.fromkeys(column for client in clients for column in client))
    rows = [[cell(client, column) for column in columns] for client in clients]
    return wandb_client.client().Table(columns, rows)
