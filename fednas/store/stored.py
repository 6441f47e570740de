"""Reading a run's folder. It needs neither the data nor torch."""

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
from fednas.store.files import read_csv, reading, shallow

RESULTS = "results.json"
METRICS = "metrics.csv"
TIMES = "times.csv"
PARTITION = "partition.csv"
GENOTYPE = "genotype.json"
CONFIG = "config.yaml"
REWRITE = f"Delete {RESULTS} and use `fednas resume`, which writes it again from the checkpoints."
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
        if not (path := self.folder / RESULTS).is_file():
            raise FedNASError(f"{self.folder} has no {RESULTS}. Give a finished run's folder.")
        with reading(path, REWRITE):
            return migrate.results(shallow(json.loads(path.read_bytes())), path)

    @cached_property
    def config(self) -> dict[str, Any]:
        with reading(path := self.folder / CONFIG, "Restore it, or use overwrite=true."):
            return deepcopy(_config(path.read_text("utf-8-sig")))

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """A row per phase and round, without its empty cells."""
        with self._rows(METRICS) as rows:
            as_text = ("phase", "left_out")
            return [{k: x if k in as_text else json.loads(x) for k, x in row} for row in rows]

    @cached_property
    def times(self) -> dict[tuple[str, int], dict[str, float]]:
        """Each round's seconds and multiply-accumulates, as far as known, by phase and round."""
        with self._rows(TIMES) as rows:
            return {
                (phase, int(round)): {name: float(cell) for name, cell in cells}
                for (_, phase), (_, round), *cells in rows
            }

    @cached_property
    def partition(self) -> tuple[list[str], list[str], np.ndarray]:
        """Client ids, class names, and images by client and class."""
        with reading(path := self.folder / PARTITION, REWRITE):
            header, *rows = filter(None, read_csv(path))
            return [row[0] for row in rows], header[1:], np.array([x[1:] for x in rows], dtype=int)

    @contextmanager
    def _rows(self, name: str) -> Iterator[list[list[tuple[str, str]]]]:
        """Each row's filled cells, with their columns' names."""
        with reading(path := self.folder / name, REWRITE):
            header, *rows = filter(None, read_csv(path))
            yield [[pair for pair in zip(header, row, strict=True) if pair[1]] for row in rows]


@lru_cache(maxsize=4096)
def _config(text: str) -> dict[str, Any]:
    """YAML is slow to read, and every new job of a sweep looks at all the others."""
    return migrate.config(dict(shallow(yaml.safe_load(text))))
