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


class Replaying(Tracker):
    """Sends each round once, also those from before a break."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.sent = folder, set[tuple[str, int]]()

    def send(self, phase: str, numbers: dict[str, Any]) -> None:
        raise NotImplementedError

    def log_round(self, phase: str, row: Mapping[str, Any]) -> None:
        earlier = [] if self.sent else StoredRun(self.folder).metrics
        for each in (*earlier, {**row, "phase": phase}):
            if (place := (each["phase"], each["round"])) not in self.sent:
                self.sent.add(place)
                self.send(each["phase"], numbers(each))

    def log_result(self, run: StoredRun) -> None:
        for row in run.metrics:
            self.log_round(row["phase"], row)


def numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if isinstance(value, int | float)}
