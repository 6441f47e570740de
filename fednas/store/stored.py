"""Reads the results, settings and tables in a run's folder. It needs neither the data nor torch.

Each file is read at first use, and converted if an earlier release wrote it.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fednas.errors import FedNASError
from fednas.store import migrate
from fednas.store.files import read_csv, reading, require_shallow

EXPORT = "export"  # the subfolder into which models are exported by default
RESULTS = "results.json"
METRICS = "metrics.csv"
TIMES = "times.csv"
PARTITION = "partition.csv"
GENOTYPE = "genotype.json"
CONFIG = "config.yaml"
REWRITE = f"Delete {RESULTS} and use `fednas resume`, which writes it again from the checkpoints."
# For each status of a run that has no result: the end of a sentence that says why, with the fix.
FAILED = {
    "diverged": "diverged, as the clients' updates are not finite. Lower lr.",
    "unanswered": "ended before any client answered. Raise rounds or clients_per_round, or lower "
    "client_dropout.",
}


@dataclass(frozen=True)
class StoredRun:
    """The files of the run in `folder`. A damaged one raises an error that says what to do."""

    folder: Path

    @cached_property
    def results(self) -> dict[str, Any]:
        """The content of results.json, which only a run that has ended has."""
        path = self.folder / RESULTS
        if not path.is_file():
            raise FedNASError(f"{self.folder} has no {RESULTS}. Give a finished run's folder.")
        with reading(path, REWRITE):
            return migrate.results(require_shallow(json.loads(path.read_bytes())), path)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The run's settings from config.yaml, as a nested dict."""
        path = self.folder / CONFIG
        with reading(path, "Restore it, or use overwrite=true."):
            return deepcopy(_parse_config(path.read_text("utf-8-sig")))

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.csv, one for each phase and round, without their empty cells."""
        text_columns = ("phase", "left_out")
        with self._read_rows(METRICS) as rows:
            return [
                {name: cell if name in text_columns else json.loads(cell) for name, cell in row}
                for row in rows
            ]

    @cached_property
    def times(self) -> dict[tuple[str, int], dict[str, float]]:
        """Each round's seconds and multiply-accumulates, as far as known, by phase and round."""
        with self._read_rows(TIMES) as rows:
            return {
                (phase, int(round)): {name: float(cell) for name, cell in cells}
                for (_, phase), (_, round), *cells in rows
            }

    @cached_property
    def partition(self) -> tuple[list[str], list[str], np.ndarray]:
        """From partition.csv: the client ids, the class names, and images as clients × classes."""
        path = self.folder / PARTITION
        with reading(path, REWRITE):
            header, *rows = filter(None, read_csv(path))
            counts = np.array([row[1:] for row in rows], dtype=int)
            return [row[0] for row in rows], header[1:], counts

    @contextmanager
    def _read_rows(self, file_name: str) -> Iterator[list[list[tuple[str, str]]]]:
        """Provide the rows of that CSV file of the run, each as its filled (column, text) cells.

        This is a context, so that an error in parsing those cells is blamed on the file too.
        """
        path = self.folder / file_name
        with reading(path, REWRITE):
            header, *rows = filter(None, read_csv(path))
            yield [
                [(name, cell) for name, cell in zip(header, row, strict=True) if cell]
                for row in rows
            ]


@lru_cache(maxsize=4096)
def _parse_config(text: str) -> dict[str, Any]:
    """Parse the text of a config.yaml, and convert it to today's settings.

    The result is cached: YAML is slow to read, and every new job of a sweep looks at all others.
    """
    return migrate.config(dict(require_shallow(yaml.safe_load(text))))
