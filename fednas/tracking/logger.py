"""Where a run reports as it goes. Its fields are the `logger.*` keys."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fednas.options import Component
from fednas.store.stored import StoredRun


class Tracker:
    """One run's connection to a logger. This one reports nowhere."""

    def log_round(self, phase: str, row: Mapping[str, Any]) -> None:
        """Called with each new row of metrics.csv."""

    def log_result(self, run: StoredRun) -> None:
        """Called once the run's folder is complete."""


class Logger(Component):
    @contextmanager
    def track(self, folder: Path, config: Mapping[str, Any]) -> Iterator[Tracker]:
        yield Tracker()
