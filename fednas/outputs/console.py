"""The terminal: messages, the progress bar and the closing summary. Names are never markup."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from fednas.console import console, duration, errors
from fednas.heartbeat import activity
from fednas.models import genotype_text
from fednas.models.space import CELL_KINDS, NODES
from fednas.outputs.stored import StoredRun


class MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            console.print(record.getMessage())
        else:
            errors.print(Text.assemble(("Warning: ", "yellow"), record.getMessage()))


def size(count: float) -> str:
    for unit in ("bytes", "KB", "MB", "GB"):
        if count < 999.5:  # which rounds to 1000
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


class RoundBar:
    """Phase, round, accuracy and time left. It also moves within a round, client by client."""

    def __init__(self, phase: str, done: int, rounds: int, clients_per_round: int) -> None:
        self.phase, self.first, self.rounds = phase, done, rounds
        self.clients_per_round = clients_per_round
        self.done, self.answers, self.accuracy = done, 0, "-"
        self.scored: int | None = None  # tasks, while a round is being scored
        self.seconds_left: float | None = None
        self.started = time.monotonic()
        self._marks = [(self.started, done)]  # the start, and the end of the first round
        self.progress = Progress(
            TextColumn(f"{phase:8}", style="bold"),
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

    def counting(self, answers: Iterable[Any], scoring: bool = False) -> Iterator[Any]:
        self.scored = 0 if scoring else None
        for answer in answers:
            if self.scored is None:
                self.answers += 1
            else:
                self.scored += 1
            self._update()
            yield answer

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
        position = min(self.rounds, self.done + min(1, self.answers / self.clients_per_round))
        # The first round also warms up, so it sets the pace only until another has ended.
        since, start = self._marks[-1 if self.done > self._marks[-1][1] else 0]
        if position > start:
            pace = (time.monotonic() - since) / (position - start)
            self.seconds_left = pace * (self.rounds - position)
        self.progress.update(self.task, completed=position, description=self._line())

    def _line(self) -> str:
        left = "?" if self.seconds_left is None else duration(self.seconds_left)
        line = f"round {self.done}/{self.rounds}  val accuracy {self.accuracy}  {left} left"
        if self.scored is not None:
            return f"{line}  scoring: {self.scored} done"
        return f"{line}  clients: {self.answers} done" if self.answers else line

    def _log_line(self) -> str:
        return f"{self.phase:8} {self._line()}"


def print_summary(run: StoredRun) -> None:
    results = run.results
    console.print()
    if results["genotype"]:
        _print_cells(results["genotype"])
    for label, value in _facts(run):
        console.print(Text.assemble((f"{label:16}", "bold"), value))


def _print_cells(fields: Mapping[str, Any]) -> None:
    genotype = genotype_text.from_json(fields)
    for kind in CELL_KINDS:
        console.print(Text(f"{kind.capitalize()} cell", "bold"))
        for node in NODES:
            terms = (f"{op}({source})" for op, source, to in genotype.edges(kind) if to == node)
            console.print(f"  node {node} = {' + '.join(terms)}")


def _facts(run: StoredRun) -> Iterator[tuple[str, str]]:
    results = run.results
    if results["status"] == "diverged":
        yield "Diverged", f"in round {results['rounds']}"
    if results["test_accuracy"] is not None:
        yield from _scores(results)
    yield "Model", f"{results['model']}, {results['parameters']:,} parameters"
    if results.get("epsilon") is not None:
        yield "Privacy", f"epsilon {results['epsilon']:.3f} at delta {results['delta']:g}"
    sent = size(results["bytes_up"] + results["bytes_down"])
    yield "Cost", f"{duration(results['seconds'])}, {sent} sent"
    yield "Folder", str(run.folder)


def _scores(results: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield (
        "Test accuracy",
        f"{results['test_accuracy']:.2%} at round {results['selected_round']} of "
        f"{results['rounds']} (validation {results['val_accuracy']:.2%})",
    )
    auroc = "" if results["auroc"] is None else f", AUROC {results['auroc']:.3f}"
    yield (
        "Balanced",
        f"{results['test_balanced_accuracy']:.2%}{auroc}; "
        f"the majority class scores {results['majority_accuracy']:.2%}",
    )
    if "test_deviation" in results:
        yield (
            "Over clients",
            f"weighted mean {results['test_weighted_accuracy']:.2%}, deviation "
            f"{results['test_deviation']:.2%}, worst tenth {results['test_worst_tenth']:.2%}",
        )
    if "adaptation_gain" in results:
        yield "Adaptation", f"{100 * results['adaptation_gain']:+.2f} points over the global model"
