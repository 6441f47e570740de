"""The runs in and below some folders."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fednas.errors import FedNASError
from fednas.report.trial import Trial
from fednas.store import stored
from fednas.store.stored import StoredRun

STARTED = {"run.json", stored.CONFIG}  # a run's first files


@dataclass
class Found:
    runs: list[StoredRun] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # a sentence for each run without a result


def find_runs(folders: Sequence[Path]) -> Found:
    found, seen = Found(), set[Path]()
    for top in folders:
        if not top.is_dir():
            raise FedNASError(f"{top} is not a folder. Give a run's folder, or one above it.")
        for folder in _run_folders(top, seen):
            if not (folder / stored.RESULTS).exists():
                found.left_out.append(f"{folder} is unfinished. Its command continues it.")
                continue
            run = StoredRun(folder)
            try:
                Trial.of(run)
            except FedNASError as error:
                found.left_out.append(str(error))
            else:
                found.runs.append(run)
    return found


def _run_folders(top: Path, seen: set[Path]) -> Iterator[Path]:
    """A run's folder is not entered: it may hold copies of its earlier results."""
    for name, below, files in os.walk(top, followlinks=True):
        folder = Path(name)
        repeated = folder.resolve() in seen
        seen.add(folder.resolve())
        is_run = STARTED.issubset(files) or stored.RESULTS in files
        if is_run and not repeated:
            yield folder
        below[:] = [] if is_run or repeated else sorted(b for b in below if not b.startswith("."))
