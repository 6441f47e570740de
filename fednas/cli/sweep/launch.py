"""Plans a sweep, has Hydra launch its jobs, and reports on them.

A sweep is one command that starts a run, or job, for each combination of some settings' values.
Those settings are its axes. An override is one "key=value" argument, and a preset is a file of
settings that `experiment=NAME` chooses.
"""

import math
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import hydra
import psutil
from hydra.core.override_parser.types import Override
from hydra.core.utils import env_override
from hydra.types import RunMode
from omegaconf import DictConfig

from fednas import config
from fednas.cli.sweep.job import Sweep
from fednas.console import console, errors, printable
from fednas.errors import FedNASError
from fednas.heartbeat import activity
from fednas.store.identity import EXTENDABLE, FREE, NEUTRAL, checksum
from fednas.store.stored import CONFIG

MAX_JOBS = 10_000


def plan_sweep(overrides: Sequence[str], config_dir: Path | None, multirun: bool) -> Sweep | None:
    """Work out a sweep's axes, size and folder, or return None if the command is a single run.

    Args:
        overrides: The command's "key=value" arguments.
        config_dir: A folder with the user's own Hydra configs, if any.
        multirun: Whether -m was given. A preset may be a sweep without it.
    """
    may_be_sweep = any(text.startswith(("experiment=", "hydra.mode=")) for text in overrides)
    if not (multirun or may_be_sweep):
        return None
    hydra_overrides = config.for_hydra(overrides, config_dir, sweeping=True)
    constants = [
        str(override.input_line)
        for override in config.parse_overrides(hydra_overrides)
        if not override.is_sweep_override()
    ]
    common = config.compose_unresolved(constants, with_hydra=True)
    if not (multirun or common.hydra.mode == RunMode.MULTIRUN):
        return None

    preset_axes = common.hydra.sweeper.get("params") or {}
    parsed = config.parse_overrides(
        [*(f"{key}={preset_axes[key]}" for key in preset_axes), *hydra_overrides]
    )
    # A preset's axis stays in the names when it is narrowed, so that its parts can share a folder.
    swept_keys = (override.key_or_group for override in parsed if override.is_sweep_override())
    axes = tuple(dict.fromkeys(swept_keys))
    # The last override of each key counts.
    by_key = {
        override.key_or_group: override for override in parsed if not override.is_hydra_override()
    }
    job_count = math.prod(map(_count_values, by_key.values()))
    if job_count > MAX_JOBS:
        raise FedNASError(
            f"This sweep has more than {MAX_JOBS:,} jobs, which is the limit. Give fewer values "
            f"for {', '.join(axes)}, or run it in parts with the same out=."
        )
    folder = _choose_folder(common, [by_key[key] for key in by_key if key not in axes])
    launcher = common.hydra.launcher._target_.rpartition(".")[2]
    if launcher == "SlurmLauncher" and common.overwrite:
        raise FedNASError(
            "With overwrite=true, a job would start over each time SLURM requeues it. "
            f"Delete {folder}, or choose another out=."
        )
    return Sweep(hydra_overrides, common, folder, axes, job_count, launcher)


def run_sweep(sweep: Sweep) -> int:
    """Launch a sweep's jobs, wait for them, report on them, and return the exit code."""
    jobs = "1 job" if sweep.job_count == 1 else f"{sweep.job_count:,} jobs"
    console.print(f"A sweep of {jobs}, in {printable(str(sweep.folder))}.")
    earlier_children = set(psutil.Process().children())
    try:
        with activity(sweep.describe_progress), config.explain_hydra_errors():
            _launch_jobs(sweep)
    except BaseException as error:
        _stop_local_jobs(sweep, earlier_children)
        if type(error).__module__.startswith(("joblib", "submitit")):
            raise FedNASError(
                f"The launcher lost a job: {error}\nRun the same command again to continue the "
                "sweep."
            ) from error
        raise
    _report_outcomes(sweep)
    return 0


def _launch_jobs(sweep: Sweep) -> None:
    """Have Hydra run all the sweep's jobs, and return when they have ended."""
    python_path = [os.environ["PYTHONPATH"]] if os.environ.get("PYTHONPATH") else []
    if config.HOME != config.PACKAGE:  # in a clone, whose code submitit's jobs must find
        python_path.append(str(config.HOME))
    # Hydra reads sys.argv, and prints errors itself unless told to let them through.
    variables = {"HYDRA_FULL_ERROR": "1", "PYTHONPATH": os.pathsep.join(python_path)}
    folder_override = f"hydra.sweep.dir={config.literal(str(sweep.folder))}"
    original_argv = sys.argv
    sys.argv = [sys.argv[0], "--multirun", *sweep.overrides, folder_override]
    try:
        with env_override(variables):
            hydra.main(str(config.CONF), "config", version_base="1.3")(sweep.run_job)()
    finally:
        sys.argv = original_argv


def _report_outcomes(sweep: Sweep) -> None:
    """Print how the jobs ended, and write the sweep's report.

    Raises:
        FedNASError: If a job failed, or all diverged. That some diverge is a result.
    """
    outcomes = sweep.read_outcomes()
    counts = Counter(outcome["status"] for outcome in outcomes)
    tally = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    console.print(f"\nJobs in {sweep.folder}: {tally or 'none ended'}.")
    for outcome in outcomes:
        if outcome["status"] == "failed":
            errors.print(f"Failed: {outcome['job']}: {outcome['detail']}")
    if sweep.common.report and (counts["finished"] or counts["diverged"]):
        from fednas.cli.report import after_sweep

        with activity(lambda: "Writing the report"):
            after_sweep(sweep.folder, sweep.common.logger.name == "wandb")
    if counts["failed"]:
        raise FedNASError(
            f"{counts['failed']} of {len(outcomes)} jobs failed. Fix the cause and run the same "
            "command again, which skips the finished jobs."
        )
    if outcomes and counts["diverged"] == len(outcomes):
        raise FedNASError("Every job diverged: the clients' updates are not finite. Lower lr.")


def _stop_local_jobs(sweep: Sweep, earlier_children: set[psutil.Process]) -> None:
    """Kill the jobs that submitit started on this machine. Those on a cluster go on.

    Args:
        earlier_children: This process's children from before the sweep, which are left alone.
    """
    if sweep.launcher == "SlurmLauncher":
        errors.print("Submitted jobs stay on the cluster: squeue lists them, scancel ends them.")
    if sweep.launcher == "LocalLauncher":
        for controller in set(psutil.Process().children()) - earlier_children:
            with suppress(psutil.NoSuchProcess):
                for process in [controller, *controller.children()]:
                    process.kill()


def _count_values(override: Override) -> int:
    """Count the values that an override lists, and stop past `MAX_JOBS`, as it may be vast."""
    if not override.is_discrete_sweep():
        return 1
    return len(list(islice(override.sweep_iterator(), MAX_JOBS + 1)))


def _choose_folder(common: DictConfig, constants: list[Override]) -> Path:
    """Choose the sweep's folder: `out`, else hydra.sweep.dir, else one named by a checksum.

    Args:
        common: The settings that all jobs share, with Hydra's own.
        constants: The overrides that do not vary, from which the checksum is made.
    """
    chosen = common.hydra.sweep.dir if common.out is None else common.out
    if common.out is None and chosen == ".":
        lines = sorted(str(override.input_line) for override in filter(_affects_folder, constants))
        chosen = Path("runs", f"sweep-{checksum(repr(lines))}")
    if chosen == "":
        raise FedNASError("out is empty. Name a folder for the sweep, or leave it out.")
    folder = Path(str(chosen)).expanduser()
    if (folder / CONFIG).exists():
        raise FedNASError(f"{folder} holds a single run's {CONFIG}. Choose another out=.")
    return folder


def _affects_folder(override: Override) -> bool:
    """Tell whether an override counts in the checksum that names a sweep's default folder.

    The number of rounds does not, nor a key such as the executor that changes no result, nor a key
    at the default that `NEUTRAL` lists for it.
    """
    key, value = override.key_or_group, override.value()
    is_neutral = any(name in NEUTRAL and NEUTRAL[name] == value for name in (key, f"{key}.name"))
    return not (is_neutral or key in EXTENDABLE or key.partition(".")[0] in FREE)
