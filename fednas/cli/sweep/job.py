"""One job of a sweep, in whichever process the launcher chose. It records how it ended."""

import json
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import env_override
from omegaconf import DictConfig

from fednas import cli, config
from fednas.cli.sweep.folders import job_folder, job_name
from fednas.collector import lasting_imports
from fednas.console import console, errors
from fednas.errors import FedNASError
from fednas.stopping import Stopped
from fednas.store.files import write_json
from fednas.store.stored import FAILED

FORMAT = 1
OUTCOMES = ".jobs"


@dataclass(frozen=True)
class Sweep:
    """What all jobs share. The launcher pickles it, and sends it along with each."""

    folder: Path
    axes: tuple[str, ...]
    size: int
    preset_axes: dict[str, str]
    launcher: str
    parallel_jobs: int  # on one machine
    launch: str  # tells this command's outcomes from those of earlier ones
    process: int  # the command's own

    def run_job(self, composed: DictConfig) -> None:
        """A failure is recorded and not raised, since Hydra would end the sweep on it."""
        hydra = HydraConfig.get()
        overrides = OverridesParser.create().parse_overrides(list(hydra.overrides.task))
        given = {override.key_or_group: override.value() for override in overrides}
        name = job_name({key: given[key] for key in self.axes})
        title = f"Job {hydra.job.num + 1} of {self.size}, {name}"
        self._set_up_process()
        console.print(title, style="bold")
        try:
            if dict(hydra.sweeper.get("params") or {}) != self.preset_axes:
                raise FedNASError("This preset is a sweep of its own. Run it alone.")
            with self._surroundings(composed.dry_run):
                status, detail = self._carry_out(composed, given)
        except Exception as error:
            advice = None if os.environ.get("FEDNAS_TRACEBACK") else cli.advice_for(error)
            status, detail = "failed", advice or traceback.format_exc().rstrip()
        (errors if status == "failed" else console).print(f"{title}: {status}. {detail}".rstrip())
        outcome = {"launch": self.launch, "job": name, "status": status, "detail": detail}
        write_json(self.folder / OUTCOMES / f"{name}.json", {"format": FORMAT} | outcome)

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
        # Imported here, so that a login node need not load torch to submit jobs.
        with lasting_imports():
            from fednas.config.settings import Settings
            from fednas.running.experiment import run_experiment

        settings = Settings.checked(config.resolved(composed))
        out = job_folder(self.folder, {key: given[key] for key in self.axes}, settings.as_config())
        # The sweep writes one report on all its jobs, so theirs must be asked for.
        own_report = settings.report and "report" in given
        settings = settings.model_copy(update={"out": str(out), "report": own_report})
        while True:
            try:
                run = run_experiment(settings)
                break
            except Stopped as stop:
                # Pre-emption begins with SIGTERM, and submitit requeues on a later signal.
                if self.launcher != "SlurmLauncher" or stop.exit_code != 128 + signal.SIGTERM:
                    raise
        if settings.dry_run:
            return "estimated", ""
        results = run.results
        if results["status"] == "diverged":
            return "diverged", f"The updates were not finite in round {results['rounds']}."
        if results["status"] in FAILED:
            return "failed", f"Training {FAILED[results['status']]}"
        return "finished", (
            f"Validation accuracy {results['val_accuracy']:.2%}, "
            f"test accuracy {results['test_accuracy']:.2%}."
        )

    def _set_up_process(self) -> None:
        if os.getpid() != self.process:
            cli.show_messages()
            if self.launcher == "JoblibLauncher":
                _end_with(self.process)

    @contextmanager
    def _surroundings(self, dry_run: bool) -> Iterator[None]:
        from fednas.federation.executors import resources

        variables = {
            "WANDB_RUN_GROUP": os.environ.get("WANDB_RUN_GROUP") or self.folder.resolve().name,
            resources.PARALLEL_JOBS: str(self.parallel_jobs * resources.parallel_jobs()),
        }
        # Progress bars from several jobs would draw over each other.
        was_quiet = console.quiet
        console.quiet = self.launcher == "JoblibLauncher" and self.parallel_jobs > 1 and not dry_run
        try:
            with env_override(variables):
                yield
        finally:
            console.quiet = was_quiet


@cache
def _end_with(command: int) -> None:
    """joblib's processes would outlive a killed command, and keep their folders locked."""
    import psutil

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(command)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
