"""`fednas resume RUN [rounds=N]`: go on with a run, by the settings and splits that it stored."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from fednas.config import composed
from fednas.errors import FedNASError
from fednas.store.identity import BY_CONTENT, EXTENDABLE, FREE, flattened

MAY_CHANGE = {*EXTENDABLE, *BY_CONTENT, *FREE} - {"out", "overwrite", "dataset.decoding"}


def main(arguments: Sequence[str]) -> int:
    parser = ArgumentParser("fednas resume", description="Continue or extend a stored run.")
    parser.add_argument("folder", metavar="RUN", help="the run's folder")
    parser.add_argument(
        "changes",
        nargs="*",
        metavar="key=value",
        help="more rounds or retrain.rounds; where files have moved; device, executor or logger",
    )
    parser.add_argument(
        "--trust", action="store_true", help="let RUN import code that is not part of FedNAS"
    )
    parser.add_argument(
        "--changed-code", action="store_true", help="go on although your own code has changed"
    )
    options = parser.parse_intermixed_args(arguments)
    keys = [each.partition("=")[0] for each in options.changes]
    for key in keys:
        if not {key, key.partition(".")[0]} & MAY_CHANGE:
            raise FedNASError(
                f"{key} would make this another run. resume takes more rounds or retrain.rounds, "
                "the paths of files that have moved, device, threads, executor, logger and report."
            )
    # Imported here, so that --help need not wait for torch.
    from fednas.cli.summary import conclude
    from fednas.planning.stored import stored_settings
    from fednas.running.experiment import run_experiment
    from fednas.store.folder import RunFolder
    from fednas.store.stored import CONFIG, StoredRun

    folder = RunFolder(Path(options.folder).expanduser())
    if not folder.holds_a_run:
        inside = min(folder.path.glob(f"*/{CONFIG}"), default=None)
        hint = f", such as {inside.parent}, or repeat the sweep's command" if inside else ""
        raise FedNASError(f"{folder.path} holds no run. Give one run's folder{hint}.")
    config = StoredRun(folder.path).config
    groups = {key.partition(".")[0] for key in keys if "." in key} & {"executor", "logger"} - {
        *keys
    }
    chosen = [f"{group}={config[group]['name']}" for group in groups]
    forced = [f"++{x}" if x.startswith("dataset.") else x for x in options.changes]
    values = composed([*chosen, *forced])
    changes = {key: values[key] if key in values else flattened(values)[key] for key in keys}

    if folder.finished and not (changes.keys() & EXTENDABLE):  # which needs no data
        return conclude(StoredRun(folder.path))
    settings = stored_settings(folder, changes, options.trust)
    run = run_experiment(settings, options.changed_code)
    return 0 if settings.dry_run else conclude(run)
