"""Show the progress of a stage (one phase of a run): as a bar in a terminal, or lines in a log."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.progress import BarColumn, Progress, TextColumn

from fednas.console import console, duration
from fednas.federation.stage import Stage
from fednas.federation.state import Row
from fednas.heartbeat import activity


class RoundBar:
    """A progress display with the round, the validation accuracy, the time left and tasks done."""

    def __init__(self, stage: Stage, rounds_done: int) -> None:
        """Set up the bar for `stage`, which resumes after `rounds_done` rounds, or starts at 0."""
        self._stage = stage
        self._accuracy = "-"
        self._tasks_done = 0
        columns = TextColumn("{task.description}", markup=False), BarColumn()
        # The pace is that of all rounds but the first, which also warms up.
        self._progress = Progress(*columns, console=console, speed_estimate_period=math.inf)
        self._task = self._progress.add_task("", total=stage.rounds, completed=rounds_done)
        self._refresh_text()

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Display the bar inside the `with` block. A log file gets a line now and then instead."""
        bar = self._progress if console.is_terminal else nullcontext()
        with activity(self._status_line), bar:
            yield

    def count_task(self) -> None:
        """Count one more client task of the current round as done."""
        self._tasks_done += 1
        self._refresh_text()

    def round_ended(self, row: Row) -> None:
        """Advance the bar. Outside a terminal, print a line if the round was scored.

        Args:
            row: The round's metrics, with its number and, if it was scored, `val_accuracy`.
        """
        self._tasks_done = 0
        is_scored = "val_accuracy" in row
        if is_scored:
            self._accuracy = f"{row['val_accuracy']:.1%}"
        self._progress.update(self._task, completed=row["round"])
        self._refresh_text()
        if is_scored and not console.is_terminal:
            console.print(self._status_line())

    def _refresh_text(self) -> None:
        """Put the current status line beside the bar."""
        self._progress.update(self._task, description=self._status_line())

    def _status_line(self) -> str:
        """Describe the progress, as in "search   round 6/10  val accuracy 75.0%  0:03:20 left"."""
        (task,) = self._progress.tasks
        parts = [f"{self._stage.name:8} round {task.completed}/{self._stage.rounds}"]
        if self._stage.eval_every:
            parts.append(f"val accuracy {self._accuracy}")
        time_left = "?" if task.time_remaining is None else duration(task.time_remaining)
        parts.append(f"{time_left} left")
        if self._tasks_done:
            parts.append(f"tasks: {self._tasks_done} done")
        return "  ".join(parts)
