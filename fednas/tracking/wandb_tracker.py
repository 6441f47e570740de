"""Sends one run to Weights & Biases (W&B): its curves, summary, clients, figures and genotype.

A phase is a part of a run, such as "search" or "retrain", and metrics.csv has a row for each of its
rounds. A genotype describes a network's architecture. A failure here is only a warning.
"""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fednas.report.cell_text import budget_text
from fednas.report.comparison import compare
from fednas.report.gain import read_gain
from fednas.report.sites import network_text
from fednas.report.trial import Trial
from fednas.store import stored
from fednas.store.stored import StoredRun
from fednas.tracking.logger import ReplayingTracker, numeric_values
from fednas.tracking.wandb_client import import_wandb

# The last phase's scores are logged again under this prefix, so that all methods share a panel.
TESTED = "tested"
TEXT_RESULTS = ("status", "model", "state_sha256", "selected_by", "tuning_kept")

log = logging.getLogger(__name__)


@contextmanager
def warn_on_error(message: str) -> Iterator[None]:
    """Turn an exception in the block into a logged warning that starts with `message`."""
    try:
        yield
    except Exception as error:
        log.warning("%s: %s", message, error)


class WandbTracker(ReplayingTracker):
    """One run's connection to its W&B run."""

    def __init__(self, wandb_run: Any, folder: Path, mode: str) -> None:
        """Wrap a W&B run that has started.

        Args:
            wandb_run: What `wandb.init` returned.
            folder: The FedNAS run's folder.
            mode: That run's `mode` setting, such as "global" or "personalized".
        """
        super().__init__(folder)
        self.wandb_run = wandb_run
        self.mode = mode
        self.last_uploaded: dict[str, int] = {}  # by phase: the last round from before a resume
        self.sending_failed = False
        self.training_failed = False

    def log_round(self, phase: str, row: Mapping[str, Any]) -> None:
        """Send a round's row of metrics.csv. After one failure, warn and send no further rounds."""
        if self.sending_failed:
            return
        self.sending_failed = True  # unless the block gets to its end
        with warn_on_error("W&B gets no more rounds, though metrics.csv does"):
            super().log_round(phase, row)
            self.sending_failed = False

    def send(self, phase: str, metrics: dict[str, Any]) -> None:
        """Log one round's metrics as "phase/name", unless W&B got that round before a resume."""
        for prefix in {phase, TESTED} - self.last_uploaded.keys():
            self._define_curves(prefix)
        values = {f"{phase}/{name}": value for name, value in metrics.items()}
        # Only a personalized search is its run's last phase. Any other is followed by retraining.
        if "test_accuracy" in metrics and (phase != "search" or self.mode == "personalized"):
            names = [name for name in metrics if name.endswith(("round", "accuracy"))]
            values |= {f"{TESTED}/{name}": metrics[name] for name in names}
        if metrics["round"] > self.last_uploaded[phase]:
            self.wandb_run.log(values)

    def _define_curves(self, prefix: str) -> None:
        """Have W&B plot the metrics "prefix/…" by round, and note the last round that it has."""
        axis = f"{prefix}/round"
        self.wandb_run.define_metric(axis, hidden=True)
        self.wandb_run.define_metric(f"{prefix}/*", step_metric=axis)
        is_resumed = self.wandb_run.resumed
        self.last_uploaded[prefix] = self.wandb_run.summary.get(axis, -1) if is_resumed else -1

    def log_result(self, run: StoredRun) -> None:
        """Send a finished run's remaining rounds, summary, clients, genotype and figures."""
        self.training_failed = run.results["status"] != "finished"
        with warn_on_error("W&B did not get the summary"):
            super().log_result(run)
            results = Trial.of(run).results  # with the figures that the report adds
            texts = {key: results[key] for key in TEXT_RESULTS if key in results}
            self.wandb_run.summary.update(numeric_values(results) | texts)
        with warn_on_error("W&B did not get the table of clients"):
            self.wandb_run.log({"clients": _clients_table(Trial.of(run))})
        if run.results["genotype"]:
            with warn_on_error("W&B did not get the genotype"):
                self._log_genotype(run)
        with warn_on_error("W&B did not get the figures"):
            self._log_figures(run)

    def _log_genotype(self, run: StoredRun) -> None:
        """Log the run's genotype.json as a W&B artifact."""
        # A copy beside the W&B run, which can then be synced later, whatever happens to the folder.
        copy = shutil.copy(run.folder / stored.GENOTYPE, self.wandb_run.dir)
        artifact = import_wandb().Artifact(f"genotype-{self.wandb_run.id}", type="genotype")
        artifact.add_file(copy, policy="immutable", skip_cache=True)
        self.wandb_run.log_artifact(artifact)

    def _log_figures(self, run: StoredRun) -> None:
        """Draw the report's figures of the run's architecture and classes, and log them."""
        from fednas.report.figures import single_run_charts, style  # slow to import

        (comparison,) = compare([run])
        images = {}
        with style.paper_style(), TemporaryDirectory() as folder:
            for _, chart in single_run_charts(comparison):
                path = Path(folder, f"{chart.name}.png")
                chart.save(path)
                images[chart.name] = import_wandb().Image(path, caption=chart.caption)
            self.wandb_run.log(images)


def _clients_table(trial: Trial) -> Any:
    """Make a `wandb.Table` with a row for each client in a run's results, and its gain in words.

    Genotypes and budgets become text, because W&B refuses a column of mixed types.
    """
    rows = [dict(client) for client in trial.results["clients"]]
    for row in rows:
        for column, to_text in (("genotype", network_text), ("budget", budget_text)):
            if column in row:
                row[column] = to_text(row[column]) if row[column] else None
        if trial.federates and (gain := read_gain(row, trial.measure)):
            row["gain_text"] = gain.text
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return import_wandb().Table(columns, [[row.get(column) for column in columns] for row in rows])
