"""metrics.csv and partition.csv."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fednas.federation.roster import Roster
from fednas.federation.state import CANDIDATES, CPU_SECONDS, DECIDED, MACS, SECONDS, Row
from fednas.store import stored
from fednas.store.files import append_csv, write_csv


def write_partition(folder: Path, roster: Roster) -> None:
    rows = ([each.id, *each.counts.sum(0).tolist()] for each in roster.clients)
    write_csv(folder / stored.PARTITION, [["client", *roster.classes], *rows])


class MetricsFile:
    """Grows by a line a round. Times are left out, so that equal runs give equal files."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / stored.METRICS
        self._histories: dict[str, Sequence[Row]] = {}
        self._names: list[str] = []

    def update(self, phase: str, history: Sequence[Row]) -> None:
        """Bring the file up to date with the history of the phase that is running."""
        written = len(self._histories.get(phase, ()))
        self._histories[phase] = history
        new = _flat_rows({phase: history[written:]})
        if self.path.exists() and all(row.keys() <= set(self._names) for row in new):
            append_csv(self.path, self._cells(new))
            return
        rows = _flat_rows(self._histories)
        names = dict.fromkeys(name for row in rows for name in row)
        self._names = sorted(names, key=lambda name: "/" in name)  # the many columns of α go last
        write_csv(self.path, [self._names, *self._cells(rows)])

    def _cells(self, rows: Sequence[Row]) -> list[list[Any]]:
        return [[row.get(name) for name in self._names] for row in rows]


def _flat_rows(histories: Mapping[str, Sequence[Row]]) -> list[Row]:
    return [{"phase": phase} | flat_row(row) for phase, rows in histories.items() for row in rows]


def flat_row(row: Row) -> Row:
    """Lists of clients become JSON."""
    return {
        name: (json.dumps(x, ensure_ascii=False) if x else None) if isinstance(x, list) else x
        for name, x in row.items()
        if name not in (SECONDS, CPU_SECONDS, MACS, CANDIDATES, DECIDED)
    }
