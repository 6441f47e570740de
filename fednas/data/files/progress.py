"""Progress of long work on files: a bar in a terminal, and a line now and then in a log."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

from fednas.heartbeat import activity

Item = TypeVar("Item")


@contextmanager
def progress(work: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with how much is done, and the total."""
    console, line = Console(stderr=True), work
    # Redirecting would take a piped standard output's lines to the terminal.
    bar = Progress(console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(work, total=None)

    def report(done: int, total: int) -> None:
        nonlocal line
        line = f"{work}: {done:,} of {total:,}"
        bar.update(task, completed=done, total=total)

    with activity(lambda: line), bar if console.is_terminal else nullcontext():
        yield report


def with_progress(
    items: Iterable[Item], total: int, work: str, done: int = 0
) -> Generator[Item, None, None]:
    with progress(work) as report:
        report(done, total)
        for count, item in enumerate(items, done + 1):
            yield item
            report(count, total)
