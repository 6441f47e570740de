"""Finds the stored runs in and below some folders."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fednas.errors import FedNASError
from fednas.report.trial import Trial
from fednas.store import stored
from fednas.store.stored import StoredRun

FIRST_FILES = {"run.json", stored.CONFIG}  # which a run writes as it starts


@dataclass
class FoundRuns:
    """The runs that a report can use, and what to tell the user about the others."""

    runs: list[StoredRun] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # a sentence for each run without a result


def find_runs(folders: Sequence[Path]) -> FoundRuns:
    """Find each run in or below the folders once, and set the unfinished and damaged ones aside."""
    found_runs = FoundRuns()
    visited: set[Path] = set()
    for top in folders:
        if not top.is_dir():
            raise FedNASError(f"{top} is not a folder. Give a run's folder, or one above it.")
        for folder in _run_folders(top, visited):
            if not (folder / stored.RESULTS).exists():
                message = f"{folder} is unfinished. Run its command again to continue it."
                found_runs.left_out.append(message)
                continue
            run = StoredRun(folder)
            try:
                Trial.of(run)  # checks the files that a report needs
            except FedNASError as error:
                found_runs.left_out.append(str(error))
            else:
                found_runs.runs.append(run)
    return found_runs


def _run_folders(top: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the folders in and below `top` that hold a run, following links.

    A run's own subfolders are not searched, as they may hold copies of its earlier results.

    Args:
        visited: The resolved paths of folders to skip. Each folder that is met is added.
    """
    for name, subfolders, files in os.walk(top, followlinks=True):
        folder = Path(name)
        is_new = folder.resolve() not in visited
        visited.add(folder.resolve())
        is_run = FIRST_FILES.issubset(files) or stored.RESULTS in files
        if is_new and is_run:
            yield folder
        if is_new and not is_run:
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        else:
            subfolders.clear()
