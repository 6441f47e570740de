"""The base classes of loggers, which send a run's metrics to a service such as W&B as it trains.

A logger holds the `logger.*` settings, and opens a tracker for each run. A run has one or more
phases, such as "search" and "retrain", and metrics.csv has a row for each round of each phase.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fednas.options import Component
from fednas.store.stored import StoredRun


class Tracker:
    """One run's connection to a logging service. This base class sends nothing."""

    def log_round(self, phase: str, row: Mapping[str, Any]) -> None:
        """Log a round that has just ended.

        Args:
            phase: The name of the round's phase.
            row: The round's row of metrics.csv, by column. Its "round" is the round's number.
        """

    def log_result(self, run: StoredRun) -> None:
        """Log the final result, once the run's folder is complete."""


class Logger(Component):
    """The settings of a logger. This base class is `logger=none`."""

    @contextmanager
    def track(self, folder: Path, config: Mapping[str, Any]) -> Iterator[Tracker]:
        """Open a tracker for one run, and close it when the block ends.

        Args:
            folder: The run's folder.
            config: All the run's settings, nested as in config.yaml.
        """
        yield Tracker()


class ReplayingTracker(Tracker):
    """A tracker that sends every round exactly once, also those from before a run was resumed."""

    def __init__(self, folder: Path) -> None:
        """Start with nothing sent. `folder` is the run's, and holds its earlier rounds."""
        self.folder = folder
        self.sent_rounds: set[tuple[str, int]] = set()  # each one's phase and number

    def send(self, phase: str, metrics: dict[str, Any]) -> None:
        """Send one round's numeric metrics, "round" among them. Subclasses implement this."""
        raise NotImplementedError

    def log_round(self, phase: str, row: Mapping[str, Any]) -> None:
        """Send a round's row of metrics.csv. The first call also sends the rows stored before."""
        stored_rows = [] if self.sent_rounds else StoredRun(self.folder).metrics
        for pending in (*stored_rows, {**row, "phase": phase}):
            key = pending["phase"], pending["round"]
            if key not in self.sent_rounds:
                self.sent_rounds.add(key)
                self.send(pending["phase"], numeric_values(pending))

    def log_result(self, run: StoredRun) -> None:
        """Send any rounds of the finished run that have not been sent yet."""
        for row in run.metrics:
            self.log_round(row["phase"], row)


def numeric_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Keep only the entries whose values are numbers."""
    return {name: value for name, value in values.items() if isinstance(value, int | float)}
