"""The command's side of a sweep: planning it before Hydra launches, and summing it up after."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import uuid4

import psutil
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write

from fednas.cli.sweep.job import Sweep
from fednas.console import console, errors, printable
from fednas.errors import FedNASError
from fednas.heartbeat import activity
from fednas.store.identity import EXTENDABLE, FREE, NEUTRAL, checksum
from fednas.store.stored import CONFIG

MOST_JOBS = 10_000

on_start: ContextVar[Callable[[DictConfig], None]] = ContextVar("on_start")


class Carried(BaseException):
    def __init__(self, error: Exception) -> None:
        self.error = error


@contextmanager
def past_hydra() -> Iterator[None]:
    """Hydra makes a warning of a callback's Exception, and prints a line of its own on a job's."""
    try:
        yield
    except Exception as error:
        raise Carried(error) from None


class Start(Callback):
    """Hydra shows the sweep's own configuration to callbacks, and to nothing else of ours."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with past_hydra():
            on_start.get()(config)


def planned(master: DictConfig) -> Sweep:
    """Read the axes, and point Hydra at the sweep's folder."""
    hydra = master.hydra
    preset_axes = dict(hydra.sweeper.get("params") or {})
    lines = [*(f"{key}={values}" for key, values in preset_axes.items()), *hydra.overrides.task]
    overrides = OverridesParser.create().parse_overrides(lines)
    latest = {override.key_or_group: override for override in overrides}
    swept = {key: each for key, each in latest.items() if each.is_sweep_override()}
    # A preset's axis stays in the names when it is narrowed, so that its parts can share a folder.
    axes = tuple(dict.fromkeys(each.key_or_group for each in overrides if each.is_sweep_override()))
    size = math.prod(_length(each) for each in swept.values())
    if size > MOST_JOBS:
        raise FedNASError(
            f"This sweep has more than {MOST_JOBS:,} jobs, which is the limit. Give fewer values "
            f"for {', '.join(swept)}, or run it in parts with the same out=."
        )

    # More rounds, more values or another launcher lead to the same folder.
    fixed = {key for key in latest if key.partition(".")[0] not in FREE} - {*axes, *EXTENDABLE}
    fixed -= {key for key in fixed if _is_neutral(key, latest[key].value())}
    folder = _folder(master, sorted(str(latest[key].input_line) for key in fixed))
    launcher = hydra.launcher._target_.rpartition(".")[2]
    if launcher == "SlurmLauncher" and master.overwrite:
        raise FedNASError(
            "With overwrite=true, a job would start over each time SLURM requeues it. "
            f"Delete {folder}, or choose another out=."
        )
    with read_write(hydra):
        hydra.sweep.dir = str(folder).replace("${", r"\${")
    at_once = _jobs_at_once(launcher, hydra.launcher, size)
    console.print(f"A sweep of {size:,} job{'s' * (size != 1)}, in {printable(str(folder))}.")
    return Sweep(folder, axes, size, preset_axes, launcher, at_once, uuid4().hex, os.getpid())


def concluded(sweep: Sweep, master: DictConfig) -> int:
    """Report on the jobs, and give the exit code. To diverge is a result, not a failure."""
    outcomes = sweep.outcomes()
    counts = Counter(outcome["status"] for outcome in outcomes)
    tally = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    console.print(f"\nJobs in {sweep.folder}: {tally or 'none ended'}.")
    for outcome in outcomes:
        if outcome["status"] == "failed":
            errors.print(f"Failed: {outcome['job']}: {outcome['detail']}")
    if master.report and counts["finished"] + counts["diverged"]:
        from fednas.cli.report import after_sweep

        with activity(lambda: "Writing the report"):
            after_sweep(sweep.folder, OmegaConf.select(master, "logger.name") == "wandb")
    if counts["failed"]:
        raise FedNASError(
            f"{counts['failed']} of {len(outcomes)} jobs failed. Mend the cause and run the same "
            "command again, which skips the finished jobs."
        )
    if outcomes and counts["diverged"] == len(outcomes):
        raise FedNASError("Every job diverged: the clients' updates are not finite. Lower lr.")
    return 0


def abandon(sweep: Sweep, earlier_children: set[psutil.Process]) -> None:
    """End the jobs that submitit started on this machine. Those on a cluster go on."""
    if sweep.launcher == "SlurmLauncher":
        errors.print("Submitted jobs stay on the cluster: squeue lists them, scancel ends them.")
    if sweep.launcher == "LocalLauncher":
        for controller in set(psutil.Process().children()) - earlier_children:
            with suppress(psutil.NoSuchProcess):
                for process in [controller, *controller.children()]:
                    process.kill()


def _is_neutral(key: str, value: Any) -> bool:
    return any(name in NEUTRAL and NEUTRAL[name] == value for name in (key, f"{key}.name"))


def _length(override: Any) -> int:
    """Counts no further than the limit, since a range may be endless in effect."""
    values = override.sweep_iterator() if override.is_discrete_sweep() else [None]
    return len(list(islice(values, MOST_JOBS + 1)))


def _folder(master: DictConfig, fixed_overrides: list[str]) -> Path:
    chosen = master.hydra.sweep.dir if master.out is None else master.out
    if master.out is None and chosen == ".":
        chosen = Path("runs", f"sweep-{checksum(repr(fixed_overrides))}")
    if chosen == "":
        raise FedNASError("out is empty. Name a folder for the sweep, or leave it out.")
    folder = Path(str(chosen)).expanduser()
    if (folder / CONFIG).exists():
        raise FedNASError(f"{folder} holds a single run's {CONFIG}. Choose another out=.")
    return folder


def _jobs_at_once(launcher: str, options: DictConfig, size: int) -> int:
    if launcher == "JoblibLauncher":
        from joblib import effective_n_jobs

        return min(size, effective_n_jobs(options.n_jobs))
    return size if launcher == "LocalLauncher" else 1
