"""A phase's progress: a bar in a terminal, and lines in a log."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn

from fednas.console import console, duration
from fednas.federation.stage import Stage
from fednas.heartbeat import activity


class RoundBar:
    """Phase, round, accuracy and time left. It also moves within a round, client by client."""

    def __init__(self, stage: Stage, done: int) -> None:
        self.stage, self.first, rounds = stage, done, stage.rounds
        self.done, self.answers, self.accuracy = done, 0, "-"
        self.scored: int | None = None  # tasks, while a round is being scored
        self.seconds_left: float | None = None if done < rounds else 0
        self.started = time.monotonic()
        self._marks = [(self.started, done)]  # the start, and the end of the first round
        self.progress = Progress(
            TextColumn(f"{stage.name:8}", style="bold"),
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            disable=not console.is_terminal,
        )
        self.task = self.progress.add_task(self._line(), total=rounds, completed=done)

    @contextmanager
    def shown(self) -> Iterator["RoundBar"]:
        with activity(self._log_line), self.progress if console.is_terminal else nullcontext():
            yield self

    def answered(self, scoring: bool) -> None:
        self.answers += not scoring
        self.scored = (self.scored or 0) + 1 if scoring else None
        self._update()

    def round_ended(self, row: Mapping[str, Any]) -> None:
        self.done, self.answers, self.scored = row["round"], 0, None
        if "val_accuracy" in row:
            self.accuracy = f"{row['val_accuracy']:.1%}"
        self._update()
        if len(self._marks) == 1:
            self._marks.append((time.monotonic(), self.done))
        if not console.is_terminal and "val_accuracy" in row:
            console.print(self._log_line())

    def _update(self) -> None:
        position = min(
            self.stage.rounds, self.done + min(1, self.answers / self.stage.tasks_per_round)
        )
        # The first round also warms up, so it sets the pace only until another has ended.
        since, start = self._marks[-1 if self.done > self._marks[-1][1] else 0]
        if position > start:
            pace = (time.monotonic() - since) / (position - start)
            self.seconds_left = pace * (self.stage.rounds - position)
        self.progress.update(self.task, completed=position, description=self._line())

    def _line(self) -> str:
        left = "?" if self.seconds_left is None else duration(self.seconds_left)
        line = f"round {self.done}/{self.stage.rounds}"
        line += f"  val accuracy {self.accuracy}" * bool(self.stage.eval_every)
        if self.scored is not None:  # the pace of rounds says nothing of the last scoring
            line += f"  {left} left" if self.seconds_left else ""
            return f"{line}  scoring: {self.scored} done"
        line += f"  {left} left"
        return f"{line}  clients: {self.answers} done" if self.answers else line

    def _log_line(self) -> str:
        return f"{self.stage.name:8} {self._line()}"
