"""The command's side of a sweep: planning it, having Hydra launch it, and summing it up."""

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

MOST_JOBS = 10_000


def planned(overrides: Sequence[str], own_choices: Path | None, multirun: bool) -> Sweep | None:
    """None for a single run. A preset may be a sweep without -m."""
    if not (multirun or any(each.startswith(("experiment=", "hydra.mode=")) for each in overrides)):
        return None
    written = config.for_hydra(overrides, own_choices, sweeping=True)
    constant = [str(x.input_line) for x in config.parsed(written) if not x.is_sweep_override()]
    common = config.unresolved(constant, with_hydra=True)
    if not (multirun or common.hydra.mode == RunMode.MULTIRUN):
        return None

    presets = common.hydra.sweeper.get("params") or {}
    parsed = config.parsed([*(f"{key}={values}" for key, values in presets.items()), *written])
    # A preset's axis stays in the names when it is narrowed, so that its parts can share a folder.
    axes = tuple(dict.fromkeys(each.key_or_group for each in parsed if each.is_sweep_override()))
    latest = {each.key_or_group: each for each in parsed if not each.is_hydra_override()}
    size = math.prod(map(_length, latest.values()))
    if size > MOST_JOBS:
        raise FedNASError(
            f"This sweep has more than {MOST_JOBS:,} jobs, which is the limit. Give fewer values "
            f"for {', '.join(axes)}, or run it in parts with the same out=."
        )
    folder = _folder(common, [each for key, each in latest.items() if key not in axes])
    launcher = common.hydra.launcher._target_.rpartition(".")[2]
    if launcher == "SlurmLauncher" and common.overwrite:
        raise FedNASError(
            "With overwrite=true, a job would start over each time SLURM requeues it. "
            f"Delete {folder}, or choose another out=."
        )
    return Sweep(written, common, folder, axes, size, launcher)


def carry_out(sweep: Sweep) -> int:
    jobs = f"{sweep.size:,} job{'s' * (sweep.size != 1)}"
    console.print(f"A sweep of {jobs}, in {printable(str(sweep.folder))}.")
    children = set(psutil.Process().children())
    try:
        with activity(sweep.progress), config.explained():
            _launch(sweep)
    except BaseException as error:
        _abandon(sweep, children)
        if type(error).__module__.startswith(("joblib", "submitit")):
            raise FedNASError(
                f"The launcher lost a job: {error}\nRun the same command again to continue the "
                "sweep."
            ) from error
        raise
    return _concluded(sweep)


def _launch(sweep: Sweep) -> None:
    """Hydra reads sys.argv, and prints errors itself unless told to let them through."""
    # submitit's jobs must find a clone's code.
    paths = [os.environ.get("PYTHONPATH"), config.HOME != config.PACKAGE and str(config.HOME)]
    importable = os.pathsep.join(path for path in paths if path)
    folder = f"hydra.sweep.dir={config.literal(str(sweep.folder))}"
    argv, sys.argv = sys.argv, [sys.argv[0], "--multirun", *sweep.overrides, folder]
    try:
        with env_override({"HYDRA_FULL_ERROR": "1", "PYTHONPATH": importable}):
            hydra.main(str(config.CONF), "config", version_base="1.3")(sweep.run_job)()
    finally:
        sys.argv = argv


def _concluded(sweep: Sweep) -> int:
    """Report on the jobs, and give the exit code. To diverge is a result, not a failure."""
    outcomes = sweep.outcomes()
    counts = Counter(outcome["status"] for outcome in outcomes)
    tally = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    console.print(f"\nJobs in {sweep.folder}: {tally or 'none ended'}.")
    for outcome in outcomes:
        if outcome["status"] == "failed":
            errors.print(f"Failed: {outcome['job']}: {outcome['detail']}")
    if sweep.common.report and counts["finished"] + counts["diverged"]:
        from fednas.cli.report import after_sweep

        with activity(lambda: "Writing the report"):
            after_sweep(sweep.folder, sweep.common.logger.name == "wandb")
    if counts["failed"]:
        raise FedNASError(
            f"{counts['failed']} of {len(outcomes)} jobs failed. Mend the cause and run the same "
            "command again, which skips the finished jobs."
        )
    if outcomes and counts["diverged"] == len(outcomes):
        raise FedNASError("Every job diverged: the clients' updates are not finite. Lower lr.")
    return 0


def _abandon(sweep: Sweep, earlier_children: set[psutil.Process]) -> None:
    """End the jobs that submitit started on this machine. Those on a cluster go on."""
    if sweep.launcher == "SlurmLauncher":
        errors.print("Submitted jobs stay on the cluster: squeue lists them, scancel ends them.")
    if sweep.launcher == "LocalLauncher":
        for controller in set(psutil.Process().children()) - earlier_children:
            with suppress(psutil.NoSuchProcess):
                for process in [controller, *controller.children()]:
                    process.kill()


def _length(override: Override) -> int:
    """Counts no further than the limit, since a range may be endless in effect."""
    values = override.sweep_iterator() if override.is_discrete_sweep() else [None]
    return len(list(islice(values, MOST_JOBS + 1)))


def _folder(common: DictConfig, constant: list[Override]) -> Path:
    chosen = common.hydra.sweep.dir if common.out is None else common.out
    if common.out is None and chosen == ".":
        lines = sorted(str(each.input_line) for each in constant if _names_a_sweep(each))
        chosen = Path("runs", f"sweep-{checksum(repr(lines))}")
    if chosen == "":
        raise FedNASError("out is empty. Name a folder for the sweep, or leave it out.")
    folder = Path(str(chosen)).expanduser()
    if (folder / CONFIG).exists():
        raise FedNASError(f"{folder} holds a single run's {CONFIG}. Choose another out=.")
    return folder


def _names_a_sweep(override: Override) -> bool:
    """More rounds, another executor or a key at its neutral value lead to the same folder."""
    key, value = override.key_or_group, override.value()
    neutral = any(name in NEUTRAL and NEUTRAL[name] == value for name in (key, f"{key}.name"))
    return not (neutral or key in EXTENDABLE or key.partition(".")[0] in FREE)
