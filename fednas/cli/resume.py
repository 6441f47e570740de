"""`fednas resume RUN [rounds=N]` continues or extends a run, with the settings that it stored.

Only settings that leave the rounds so far valid may change, such as the device or a file's path.
"""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fednas.config import composed
from fednas.errors import FedNASError
from fednas.store.identity import BY_CONTENT, EXTENDABLE, FREE, flattened

MAY_CHANGE = {*EXTENDABLE, *BY_CONTENT, *FREE} - {"out", "overwrite", "dataset.decoding"}
GROUPS = ("executor", "logger")  # of settings, all of which may change
CHANGES_HELP = (
    "a larger rounds or retrain.rounds, new paths of files, device, threads, executor and logger"
)


def main(arguments: Sequence[str]) -> int:
    """Run `fednas resume` with the command line's remaining arguments, and return the exit code."""
    parser = ArgumentParser("fednas resume", description="Continue or extend a stored run.")
    parser.add_argument("folder", metavar="RUN", help="the run's folder")
    parser.add_argument("changes", nargs="*", metavar="key=value", help=CHANGES_HELP)
    parser.add_argument("--trust", action="store_true", help="let the run import your own code")
    parser.add_argument(
        "--changed-code", action="store_true", help="continue although your own code was edited"
    )
    options = parser.parse_intermixed_args(arguments)
    changes = _parse_changes(options.changes)

    # Imported here, so that --help need not wait for torch.
    from fednas.cli.summary import conclude
    from fednas.planning.stored import stored_settings
    from fednas.running.experiment import run_experiment
    from fednas.store.folder import PROFILES, RECORD, RunFolder
    from fednas.store.stored import StoredRun

    folder = RunFolder(Path(options.folder).expanduser())
    if not folder.holds_a_run:
        job_record = min(folder.path.glob(f"*/{RECORD}"), default=None)  # if it holds a sweep
        hint = f", such as {job_record.parent}, or repeat the sweep's command" if job_record else ""
        raise FedNASError(f"{folder.path} holds no run. Give one run's folder{hint}.")
    if folder.finished and not changes:  # only print its summary, which needs no data
        return conclude(StoredRun(folder.path))
    if (folder.path / PROFILES).exists():
        raise FedNASError(f"{folder.path} is a study of real sites. Repeat its `fednas serve`.")
    settings = stored_settings(folder, changes, options.trust)
    run = run_experiment(settings, options.changed_code)
    return 0 if settings.dry_run else conclude(run)


def _parse_changes(overrides: Sequence[str]) -> dict[str, Any]:
    """Turn "key=value" arguments into values by key, and refuse keys that may not change.

    The keys are sorted, so that a group such as "executor" comes before "executor.workers".
    """
    by_key = {override.partition("=")[0]: override for override in overrides}
    for key in by_key:
        if key not in MAY_CHANGE and key.partition(".")[0] not in GROUPS:
            raise FedNASError(f"{key} would make this another run. resume takes {CHANGES_HELP}.")
    # The stored run may have keys that the defaults lack, which Hydra's `++` adds.
    config = composed([by_key[key] if key in GROUPS else f"++{by_key[key]}" for key in by_key])
    values = config | flattened(config)
    return {key: values[key] for key in sorted(by_key)}
