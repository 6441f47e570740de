"""Progress of long work on files: a bar in a terminal, and a line now and then in a log."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

from fednas.heartbeat import activity

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], total: int, work: str) -> Iterator[Item]:
    console, done = Console(stderr=True), 0
    # Redirecting would take a piped standard output's lines to the terminal.
    bar = Progress(console=console, transient=True, redirect_stdout=False)
    shown = bar if console.is_terminal else nullcontext()
    with activity(lambda: f"{work}: {done:,} of {total:,}"), shown:
        for item in bar.track(items, total, description=work):
            yield item
            done += 1
