"""Runs one job of a sweep, in whichever process Hydra's launcher chose, and records how it ended.

A sweep is one command that starts a run, or job, for each combination of some settings' values.
Those settings are its axes. The launcher runs the jobs in turn, through joblib or through submitit.
"""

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

OUTCOMES = ".jobs"  # in the sweep's folder, with a file for each job that has ended


@dataclass(frozen=True)
class Sweep:
    """What all jobs of a sweep share. The launcher pickles it, and sends it along with each."""

    overrides: list[str]  # the command's "key=value" arguments
    common: DictConfig  # the settings that do not vary, with Hydra's own
    folder: Path
    axes: tuple[str, ...]  # the keys that vary
    job_count: int
    launcher: str  # the name of its class, such as "JoblibLauncher"
    launch_id: str = field(default_factory=lambda: uuid4().hex)  # marks this command's outcomes
    command_pid: int = field(default_factory=os.getpid)

    def run_job(self, job_config: DictConfig) -> None:
        """Run the job whose settings Hydra has composed, and print and store how it ended.

        A failure is recorded and not raised, since Hydra would end the sweep on it.
        """
        hydra = HydraConfig.get()
        override_values = {
            override.key_or_group: override.value()
            for override in config.parse_overrides(hydra.overrides.task)
        }
        name = job_name({key: override_values[key] for key in self.axes})
        title = f"Job {hydra.job.num + 1} of {self.job_count}, {name}"
        if os.getpid() != self.command_pid:
            cli.show_messages()
            if self.launcher == "JoblibLauncher":
                _exit_with_process(self.command_pid)
        console.print(title, style="bold")
        try:
            if hydra.sweeper.get("params") != self.common.hydra.sweeper.get("params"):
                raise FedNASError("This preset is a sweep of its own. Run it alone.")
            with self._job_environment(job_config.dry_run):
                status, detail = self._train(job_config, override_values)
        except Exception as error:
            status = "failed"
            detail = cli.advice_for(error) or traceback.format_exc().rstrip()
        stream = errors if status == "failed" else console
        stream.print(f"{title}: {status}. {detail}".rstrip())
        outcome = {"launch": self.launch_id, "job": name, "status": status, "detail": detail}
        write_json(self.folder / OUTCOMES / f"{name}.json", outcome)

    def describe_progress(self) -> str:
        """Say how many of the jobs have ended."""
        return f"{len(self.read_outcomes()):,} of {self.job_count:,} jobs have ended"

    def read_outcomes(self) -> list[dict[str, Any]]:
        """Read the name, status and detail of each job that has ended under this command."""
        outcomes = []
        for path in sorted((self.folder / OUTCOMES).glob("*.json")):
            with suppress(ValueError, KeyError, TypeError):  # a damaged file
                outcome = json.loads(path.read_bytes())
                if outcome["launch"] == self.launch_id:
                    outcomes.append(outcome)
        return outcomes

    def _train(self, job_config: DictConfig, override_values: dict[str, Any]) -> tuple[str, str]:
        """Check one job's settings, and carry out its run in its own folder.

        Args:
            job_config: All the job's settings, as Hydra composed them.
            override_values: The values that the command or its preset gave this job, by key.

        Returns:
            "finished", "diverged", "failed" or, for a dry run, "estimated", and a sentence on it.
        """
        values = config.resolve(job_config)
        refuse_bad_values(values)
        # Imported here, so that a login node need not load torch to submit jobs.
        with lasting_imports():
            from fednas.config.settings import Settings
            from fednas.running.experiment import run_experiment

        settings = Settings.checked(values)
        axis_values = {key: override_values[key] for key in self.axes}
        out = job_folder(self.folder, axis_values, settings.as_config())
        # The sweep writes one report on all its jobs, so their own must be asked for.
        writes_report = settings.report and "report" in override_values
        settings = settings.model_copy(update={"out": str(out), "report": writes_report})
        run = None
        while run is None:
            try:
                run = run_experiment(settings)
            except Stopped as stop:
                # Pre-emption begins with SIGTERM, and submitit requeues on a later signal.
                if self.launcher != "SlurmLauncher" or stop.exit_code != 128 + signal.SIGTERM:
                    raise
        return ("estimated", "") if settings.dry_run else _describe_result(run.results)

    @contextmanager
    def _job_environment(self, dry_run: bool) -> Iterator[None]:
        """Inside the block, tell a job its W&B group and how many jobs share this machine.

        joblib's parallel jobs are also silenced, as their progress bars would draw over each other.

        Args:
            dry_run: Whether the job only prints an estimate, which is then not silenced.
        """
        from joblib import effective_n_jobs

        from fednas.federation.executors import resources

        was_quiet = console.quiet
        if self.launcher == "JoblibLauncher":
            parallel_jobs = min(self.job_count, effective_n_jobs(self.common.hydra.launcher.n_jobs))
            console.quiet = parallel_jobs > 1 and not dry_run
        else:  # submitit's local launcher starts all jobs at once
            parallel_jobs = self.job_count if self.launcher == "LocalLauncher" else 1
        variables = {
            "WANDB_RUN_GROUP": os.environ.get("WANDB_RUN_GROUP") or self.folder.resolve().name,
            resources.PARALLEL_JOBS: str(parallel_jobs * resources.parallel_jobs()),
        }
        try:
            with env_override(variables):
                yield
        finally:
            console.quiet = was_quiet


def _describe_result(results: dict[str, Any]) -> tuple[str, str]:
    """Turn a job's results.json into its status, and a sentence with its scores or its failure."""
    status = results["status"]
    if status in FAILED:
        return "diverged" if status == "diverged" else "failed", f"Training {FAILED[status]}"
    scores = results["val_accuracy"], results["test_accuracy"]
    val, test = ("withheld" if score is None else f"{score:.2%}" for score in scores)
    return "finished", f"Validation accuracy {val}, test accuracy {test}."


@cache
def _exit_with_process(pid: int) -> None:
    """Start a thread, once, that ends this process as soon as the process `pid` has ended.

    joblib's workers would otherwise outlive a killed command, and keep their folders locked.
    """

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
