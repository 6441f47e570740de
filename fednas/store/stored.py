"""Reading a run's folder. It needs neither the data nor torch."""

import csv
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fednas.errors import FedNASError
from fednas.store import migrate
from fednas.store.files import read_csv, shallow

RESULTS = "results.json"
METRICS = "metrics.csv"
TIMES = "times.csv"
PARTITION = "partition.csv"
GENOTYPE = "genotype.json"
CONFIG = "config.yaml"
# By status: what a run did that has no result.
FAILED = {
    "diverged": "diverged, as the clients' updates are not finite. Lower lr.",
    "unanswered": "ended before any client answered. Raise rounds or clients_per_round, or lower "
    "client_dropout.",
}


@dataclass(frozen=True)
class StoredRun:
    folder: Path

    @cached_property
    def results(self) -> dict[str, Any]:
        path = self.folder / RESULTS
        if not path.is_file():
            raise FedNASError(f"{self.folder} has no {RESULTS}. Give a finished run's folder.")
        try:
            return migrate.results(shallow(json.loads(path.read_text(encoding="utf-8-sig"))), path)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise FedNASError(
                f"{path} is damaged. Delete it and run the same command, which writes it again."
            ) from error

    @cached_property
    def config(self) -> dict[str, Any]:
        path = self.folder / CONFIG
        try:
            stored = shallow(yaml.safe_load(path.read_text(encoding="utf-8-sig")))
            return migrate.config(dict(stored))
        except (OSError, yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
            raise FedNASError(
                f"{path} is missing or damaged. Restore it, or start over with overwrite=true."
            ) from error

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """A row per phase and round, without its empty cells."""
        with self._table(METRICS) as (header, rows):
            return [
                {
                    name: cell if name in ("phase", "left_out") else json.loads(cell)
                    for name, cell in zip(header, row, strict=True)
                    if cell
                }
                for row in rows
            ]

    @cached_property
    def times(self) -> dict[tuple[str, int], dict[str, float]]:
        """Each round's seconds and multiply-accumulates, as far as known, by phase and round."""
        with self._table(TIMES) as (header, rows):
            return {
                (phase, int(round)): {
                    name: float(cell) for name, cell in zip(header[2:], cells, strict=True) if cell
                }
                for phase, round, *cells in rows
            }

    @cached_property
    def partition(self) -> tuple[list[str], list[str], np.ndarray]:
        """Client ids, class names, and images by client and class."""
        with self._table(PARTITION) as (header, rows):
            counts = np.array([row[1:] for row in rows], dtype=int)
            return [row[0] for row in rows], header[1:], counts

    @contextmanager
    def _table(self, name: str) -> Iterator[tuple[list[str], list[list[str]]]]:
        path = self.folder / name
        try:
            header, *rows = filter(None, read_csv(path))
            yield header, rows
        except (FileNotFoundError, ValueError, csv.Error, RecursionError) as error:
            raise FedNASError(
                f"{path} is missing or damaged. Delete {RESULTS} and run the same command, "
                "which writes both again from the checkpoint."
            ) from error
