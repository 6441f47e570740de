"""Writes two tables of a run's folder: metrics.csv and partition.csv.

A `Row` is a dict of one round's metrics by column, and a phase's history is the list of its rows.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fednas.federation.roster import Roster
from fednas.federation.state import CANDIDATES, CPU_SECONDS, DECIDED, MACS, SECONDS, Row
from fednas.store import stored
from fednas.store.files import append_csv, write_csv

NOT_IN_METRICS = (SECONDS, CPU_SECONDS, MACS, CANDIDATES, DECIDED)  # keys of a row


def write_partition(folder: Path, roster: Roster) -> None:
    """Write partition.csv into a run's folder: each client in `roster` with its images by class."""
    rows = ([client.id, *client.counts.sum(0).tolist()] for client in roster.clients)
    write_csv(folder / stored.PARTITION, [["client", *roster.classes], *rows])


class MetricsFile:
    """A run's metrics.csv, with a line for each round. It has no times, so equal runs match."""

    def __init__(self, folder: Path) -> None:
        """Prepare to write metrics.csv in that run's folder. The first update replaces the file."""
        self.path = folder / stored.METRICS
        self._histories: dict[str, Sequence[Row]] = {}  # by phase: the rows that are written
        self._columns: list[str] = []

    def update(self, phase: str, history: Sequence[Row]) -> None:
        """Bring the file up to date with all rows so far (`history`) of the named phase.

        New rows are appended. If they have a new column, the whole file is written again.
        """
        written = len(self._histories.get(phase, ()))
        self._histories[phase] = history
        new_rows = _flat_rows({phase: history[written:]})
        if self.path.exists() and all(row.keys() <= set(self._columns) for row in new_rows):
            append_csv(self.path, self._cells(new_rows))
            return
        rows = _flat_rows(self._histories)
        names = dict.fromkeys(name for row in rows for name in row)
        self._columns = sorted(names, key=lambda name: "/" in name)  # α's many columns go last
        write_csv(self.path, [self._columns, *self._cells(rows)])

    def _cells(self, rows: Sequence[Row]) -> list[list[Any]]:
        """List each row's values in the order of the file's columns, with None for a gap."""
        return [[row.get(name) for name in self._columns] for row in rows]


def _flat_rows(histories: Mapping[str, Sequence[Row]]) -> list[Row]:
    """Join the phases' histories, given by phase, into the file's rows, with a "phase" column."""
    return [{"phase": phase} | flat_row(row) for phase, rows in histories.items() for row in rows]


def flat_row(row: Row) -> Row:
    """Return a round's row as metrics.csv has it: without times, and with lists as JSON text.

    An empty list, such as of the clients that were left out, becomes None.
    """
    flat = {}
    for name, value in row.items():
        if name in NOT_IN_METRICS:
            continue
        if isinstance(value, list):
            value = json.dumps(value, ensure_ascii=False) if value else None
        flat[name] = value
    return flat
