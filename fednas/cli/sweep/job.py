"""One job of a sweep, in whichever process the launcher chose. It records how it ended."""

import json
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any
from uuid import uuid4

import psutil
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from omegaconf import DictConfig

from fednas import cli, config
from fednas.cli.sweep.folders import job_folder, job_name
from fednas.collector import lasting_imports
from fednas.config.plain import refuse_bad_values
from fednas.console import console, errors
from fednas.errors import FedNASError
from fednas.stopping import Stopped
from fednas.store.files import write_json
from fednas.store.stored import FAILED

OUTCOMES = ".jobs"


@dataclass(frozen=True)
class Sweep:
    """What all jobs share. The launcher pickles it, and sends it along with each."""

    overrides: list[str]
    common: DictConfig  # the settings that do not vary, with Hydra's own
    folder: Path
    axes: tuple[str, ...]
    size: int
    launcher: str
    launch: str = field(default_factory=lambda: uuid4().hex)  # marks this command's outcomes
    process: int = field(default_factory=os.getpid)  # the command's own

    def run_job(self, composed: DictConfig) -> None:
        """A failure is recorded and not raised, since Hydra would end the sweep on it."""
        hydra = HydraConfig.get()
        given = {each.key_or_group: each.value() for each in config.parsed(hydra.overrides.task)}
        name = job_name({key: given[key] for key in self.axes})
        title = f"Job {hydra.job.num + 1} of {self.size}, {name}"
        if os.getpid() != self.process:
            cli.show_messages()
            if self.launcher == "JoblibLauncher":
                _end_with(self.process)
        console.print(title, style="bold")
        try:
            if hydra.sweeper.get("params") != self.common.hydra.sweeper.get("params"):
                raise FedNASError("This preset is a sweep of its own. Run it alone.")
            with self._surroundings(composed.dry_run):
                status, detail = self._carry_out(composed, given)
        except Exception as error:
            status, detail = "failed", cli.advice_for(error) or traceback.format_exc().rstrip()
        (errors if status == "failed" else console).print(f"{title}: {status}. {detail}".rstrip())
        outcome = {"launch": self.launch, "job": name, "status": status, "detail": detail}
        write_json(self.folder / OUTCOMES / f"{name}.json", outcome)

    def progress(self) -> str:
        return f"{len(self.outcomes()):,} of {self.size:,} jobs have ended"

    def outcomes(self) -> list[dict[str, Any]]:
        """Those of this command's jobs that have ended."""
        found = []
        for path in sorted((self.folder / OUTCOMES).glob("*.json")):
            with suppress(ValueError, KeyError, TypeError):
                if (outcome := json.loads(path.read_bytes()))["launch"] == self.launch:
                    found.append(outcome)
        return found

    def _carry_out(self, composed: DictConfig, given: dict[str, Any]) -> tuple[str, str]:
        refuse_bad_values(values := config.resolved(composed))
        # Imported here, so that a login node need not load torch to submit jobs.
        with lasting_imports():
            from fednas.config.settings import Settings
            from fednas.running.experiment import run_experiment

        settings = Settings.checked(values)
        out = job_folder(self.folder, {key: given[key] for key in self.axes}, settings.as_config())
        # The sweep writes one report on all its jobs, so theirs must be asked for.
        own_report = settings.report and "report" in given
        settings, run = settings.model_copy(update={"out": str(out), "report": own_report}), None
        while run is None:
            try:
                run = run_experiment(settings)
            except Stopped as stop:
                # Pre-emption begins with SIGTERM, and submitit requeues on a later signal.
                if self.launcher != "SlurmLauncher" or stop.exit_code != 128 + signal.SIGTERM:
                    raise
        if settings.dry_run:
            return "estimated", ""
        if (status := run.results["status"]) in FAILED:
            return "diverged" if status == "diverged" else "failed", f"Training {FAILED[status]}"
        scores = run.results["val_accuracy"], run.results["test_accuracy"]
        val, test = ("withheld" if score is None else f"{score:.2%}" for score in scores)
        return "finished", f"Validation accuracy {val}, test accuracy {test}."

    @contextmanager
    def _surroundings(self, dry_run: bool) -> Iterator[None]:
        from joblib import effective_n_jobs

        from fednas.federation.executors import resources

        at_once, was_quiet = self.size if self.launcher == "LocalLauncher" else 1, console.quiet
        if self.launcher == "JoblibLauncher":
            at_once = min(self.size, effective_n_jobs(self.common.hydra.launcher.n_jobs))
            console.quiet = at_once > 1 and not dry_run  # their bars would draw over each other
        variables = {
            "WANDB_RUN_GROUP": os.environ.get("WANDB_RUN_GROUP") or self.folder.resolve().name,
            resources.PARALLEL_JOBS: str(at_once * resources.parallel_jobs()),
        }
        try:
            with env_override(variables):
                yield
        finally:
            console.quiet = was_quiet


@cache
def _end_with(command: int) -> None:
    """joblib's processes would outlive a killed command, and keep their folders locked."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(command)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
