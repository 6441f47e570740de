"""What a W&B run holds: curves, the summary, the clients, pictures and the genotype."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fednas.report.cell_text import limits
from fednas.report.comparison import compare
from fednas.report.sites import network_text
from fednas.store import stored
from fednas.store.stored import StoredRun
from fednas.tracking import wandb_client
from fednas.tracking.logger import Replaying, numbers

# The last phase's scores once more, under one name, so that all methods share a panel.
TESTED = "tested"

log = logging.getLogger(__name__)


@contextmanager
def only_a_warning(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("%s: %s", what, error)


class WandbTracker(Replaying):
    def __init__(self, run: Any, folder: Path, mode: str) -> None:
        super().__init__(folder)
        self.run, self.mode = run, mode
        self.received: dict[str, int] = {}  # by phase, the last round that the service had before
        self.broken = self.unfinished = False

    def log_round(self, phase: str, row: Mapping[str, Any]) -> None:
        if not self.broken:
            self.broken = True  # unless the block gets to its end
            with only_a_warning("W&B gets no more rounds, though metrics.csv does"):
                super().log_round(phase, row)
                self.broken = False

    def send(self, phase: str, numbers: dict[str, Any]) -> None:
        for prefix in {phase, TESTED} - self.received.keys():
            axis = f"{prefix}/round"
            self.run.define_metric(axis, hidden=True)
            self.run.define_metric(f"{prefix}/*", step_metric=axis)
            self.received[prefix] = self.run.summary.get(axis, -1) if self.run.resumed else -1
        values = {f"{phase}/{name}": value for name, value in numbers.items()}
        if "test_accuracy" in numbers and (phase != "search" or self.mode == "personalized"):
            shared = (name for name in numbers if name.endswith(("round", "accuracy")))
            values |= {f"{TESTED}/{name}": numbers[name] for name in shared}
        if numbers["round"] > self.received[phase]:
            self.run.log(values)

    def log_result(self, run: StoredRun) -> None:
        results = run.results
        self.unfinished = results["status"] != "finished"
        with only_a_warning("W&B did not get the summary"):
            super().log_result(run)
            words = "status", "model", "state_sha256", "selected_by", "tuning_kept"
            self.run.summary.update(
                numbers(results) | {k: results[k] for k in words if k in results}
            )
        with only_a_warning("W&B did not get the table of clients"):
            self.run.log({"clients": _clients_table(results["clients"])})
        if results["genotype"]:
            with only_a_warning("W&B did not get the genotype"):
                self._log_genotype(run)
        with only_a_warning("W&B did not get the figures"):
            self._log_pictures(run)

    def _log_genotype(self, run: StoredRun) -> None:
        # A copy beside the W&B run, which can then be synced later, whatever happens to the folder.
        copy = shutil.copy(run.folder / stored.GENOTYPE, self.run.dir)
        artifact = wandb_client.client().Artifact(f"genotype-{self.run.id}", type="genotype")
        artifact.add_file(copy, policy="immutable", skip_cache=True)
        self.run.log_artifact(artifact)

    def _log_pictures(self, run: StoredRun) -> None:
        from fednas.report.figures import pictures_of, style  # slow to import

        pictures = {}
        with style.paper_style(), TemporaryDirectory() as folder:
            for _, chart in pictures_of(*compare([run])):
                chart.save(path := Path(folder, f"{chart.name}.png"))
                pictures[chart.name] = wandb_client.client().Image(path, caption=chart.caption)
            self.run.log(pictures)


def _clients_table(clients: list[dict[str, Any]]) -> Any:
    """Make a table with a row for each client. W&B refuses a column of mixed types."""
    rows = [dict(client) for client in clients]
    for row in rows:
        for column, as_text in (("genotype", network_text), ("budget", limits)):
            if column in row:
                row[column] = as_text(row[column]) if row[column] else None
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return wandb_client.client().Table(columns, [list(map(row.get, columns)) for row in rows])
