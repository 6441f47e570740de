"""`fednas resume RUN [rounds=N]`: go on with a run, by the settings and splits that it stored."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fednas.config import composed
from fednas.errors import FedNASError
from fednas.store.identity import BY_CONTENT, EXTENDABLE, FREE, flattened

MAY_CHANGE = {*EXTENDABLE, *BY_CONTENT, *FREE} - {"out", "overwrite", "dataset.decoding"}
GROUPS = ("executor", "logger")
CHANGES = "more rounds or retrain.rounds, files' new paths, device, threads, executor and logger"


def main(arguments: Sequence[str]) -> int:
    parser = ArgumentParser("fednas resume", description="Continue or extend a stored run.")
    parser.add_argument("folder", metavar="RUN", help="the run's folder")
    parser.add_argument("changes", nargs="*", metavar="key=value", help=CHANGES)
    parser.add_argument("--trust", action="store_true", help="let RUN import code of your own")
    parser.add_argument("--changed-code", action="store_true", help="go on with edited code")
    options = parser.parse_intermixed_args(arguments)
    changes = _values(options.changes)

    # Imported here, so that --help need not wait for torch.
    from fednas.cli.summary import conclude
    from fednas.planning.stored import stored_settings
    from fednas.running.experiment import run_experiment
    from fednas.store.folder import PROFILES, RECORD, RunFolder
    from fednas.store.stored import StoredRun

    folder = RunFolder(Path(options.folder).expanduser())
    if not folder.holds_a_run:
        inside = min(folder.path.glob(f"*/{RECORD}"), default=None)
        hint = f", such as {inside.parent}, or repeat the sweep's command" if inside else ""
        raise FedNASError(f"{folder.path} holds no run. Give one run's folder{hint}.")
    if folder.finished and not changes:  # which needs no data
        return conclude(StoredRun(folder.path))
    if (folder.path / PROFILES).exists():
        raise FedNASError(f"{folder.path} is a study of real sites. Repeat its `fednas serve`.")
    settings = stored_settings(folder, changes, options.trust)
    run = run_experiment(settings, options.changed_code)
    return 0 if settings.dry_run else conclude(run)


def _values(changes: Sequence[str]) -> dict[str, Any]:
    """By their keys, each group before its own."""
    written = {each.partition("=")[0]: each for each in changes}
    for key in written:
        if key not in MAY_CHANGE and key.partition(".")[0] not in GROUPS:
            raise FedNASError(f"{key} would make this another run. resume takes {CHANGES}.")
    # The stored run may have keys that the defaults lack, which `++` adds.
    values = composed([each if key in GROUPS else f"++{each}" for key, each in written.items()])
    return {key: (values | flattened(values))[key] for key in sorted(written)}
