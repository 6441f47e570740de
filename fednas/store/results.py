"""results.json, metrics.csv and partition.csv."""

import hashlib
import json
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import fednas
from fednas.data.splits import Federation
from fednas.federation.meter import SCORING_TRAFFIC
from fednas.federation.phase import Phase
from fednas.federation.state import CANDIDATES, MACS, SECONDS, Row, Shelf, Snapshot, State
from fednas.store import stored
from fednas.store.files import append_csv, write_csv


def write_partition(folder: Path, federation: Federation) -> None:
    classes = federation.images.classes
    rows = ([each.id, *each.class_counts(len(classes)).tolist()] for each in federation.clients)
    write_csv(folder / stored.PARTITION, [["client", *classes], *rows])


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
    left_out = json.dumps(row["left_out"], ensure_ascii=False) if row["left_out"] else None
    return {name: row[name] for name in row if name not in (SECONDS, MACS, CANDIDATES)} | {
        "left_out": left_out
    }


def write_times(folder: Path, histories: Mapping[str, Sequence[Row]]) -> None:
    rows = (
        [phase, row["round"], row.get(SECONDS), row.get(MACS)]
        for phase in histories
        for row in histories[phase]
    )
    write_csv(folder / stored.TIMES, [["phase", "round", "seconds", "macs"], *rows])


def summarize(
    ended: Sequence[tuple[Phase, State]], shelf: Shelf, prepared: Mapping[str, State] | None = None
) -> dict[str, Any]:
    """The results that all runs have. Scores and rounds are the last phase's; costs are totals."""
    phase, state = ended[-1]
    selected = state.selected if phase.tested else None
    scores = dict(selected.scores) if selected else {}
    own_scores = scores.pop("clients", None) or [{}] * len(phase.federation.clients)
    tests = [row["test_accuracy"] for row in state.history if "test_accuracy" in row]
    phases = {name: _costs(its) | {"ended_by": "rounds"} for name, its in (prepared or {}).items()}
    phases |= {each.name: _costs(its) | {"ended_by": each.ended_by(its)} for each, its in ended}
    return {
        "format": stored.FORMAT,
        "status": "diverged" if state.diverged else "finished",
        "rounds": state.round,
        "selected_round": selected.snapshot.round if selected else None,
        "selected_by": phase.select,
        "val_accuracy": None,
        "test_accuracy": None,
        **scores,
        "optimistic_test_accuracy": max(tests, default=None),
        "classes": list(phase.federation.images.classes),
        "clients": [
            {"id": each.id, "train": len(each.train), "val": len(each.val), "test": len(each.test)}
            | ({"unseen": True} if each.index in phase.unseen else {})
            | own
            for each, own in zip(phase.federation.clients, own_scores, strict=True)
        ],
        **{
            cost: sum(costs[cost] for costs in phases.values())
            for cost in ("seconds", "bytes_up", "bytes_down", *SCORING_TRAFFIC, "updates_left_out")
        },
        "phases": phases,
        "state_sha256": state_sha256(state.latest, shelf),
        "data_sha256": phase.federation.images.fingerprint(),
        "splits_sha256": phase.federation.fingerprint(),
        "versions": versions(),
    }


def state_sha256(snapshot: Snapshot, shelf: Shelf) -> str:
    digest = hashlib.sha256(snapshot.shared.sha256().encode())
    for client, reference in sorted(snapshot.personal.items()):
        digest.update(f"{client}:{shelf.get(reference).sha256()}".encode())
    return digest.hexdigest()


def versions() -> dict[str, str]:
    return {
        "fednas": fednas.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "lightning": version("lightning"),
        "numpy": version("numpy"),
    }


def _costs(state: State) -> dict[str, Any]:
    return {
        "rounds": state.round,
        "seconds": state.seconds,
        "bytes_up": sum(row["bytes_up"] for row in state.history),
        "bytes_down": sum(row["bytes_down"] for row in state.history),
        **{name: sum(row.get(name, 0) for row in state.history) for name in SCORING_TRAFFIC},
        "updates_left_out": sum(len(row["left_out"]) for row in state.history),
    }
