"""A stage's progress: a bar in a terminal, and lines in a log."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.progress import BarColumn, Progress, TextColumn

from fednas.console import console, duration
from fednas.federation.stage import Stage
from fednas.federation.state import Row
from fednas.heartbeat import activity


class RoundBar:
    """Round, accuracy and time left. It also counts a round's tasks as they are answered."""

    def __init__(self, stage: Stage, done: int) -> None:
        self._stage, self._accuracy, self._answers = stage, "-", 0
        columns = TextColumn("{task.description}", markup=False), BarColumn()
        # The pace is that of all rounds but the first, which also warms up.
        self._progress = Progress(*columns, console=console, speed_estimate_period=math.inf)
        self._task = self._progress.add_task("", total=stage.rounds, completed=done)
        self._progress.update(self._task, description=self._line())

    @contextmanager
    def shown(self) -> Iterator[None]:
        with activity(self._line), self._progress if console.is_terminal else nullcontext():
            yield

    def answered(self) -> None:
        self._answers += 1
        self._progress.update(self._task, description=self._line())

    def round_ended(self, row: Row) -> None:
        self._answers, scored = 0, "val_accuracy" in row
        self._accuracy = f"{row['val_accuracy']:.1%}" if scored else self._accuracy
        self._progress.update(self._task, completed=row["round"])
        self._progress.update(self._task, description=self._line())
        if scored and not console.is_terminal:
            console.print(self._line())

    def _line(self) -> str:
        (task,), stage = self._progress.tasks, self._stage
        line = f"{stage.name:8} round {task.completed}/{stage.rounds}"
        line += f"  val accuracy {self._accuracy}" * bool(stage.eval_every)
        line += f"  {'?' if task.time_remaining is None else duration(task.time_remaining)} left"
        return line + f"  tasks: {self._answers} done" * bool(self._answers)
