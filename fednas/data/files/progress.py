"""Shows the progress of long work on files: a bar in a terminal, or occasional lines in a log."""

import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

from fednas.console import size
from fednas.heartbeat import activity

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    """Yield the items unchanged, and show how many of `total` are done, labelled `description`."""
    console = Console(stderr=True)
    done = 0
    # Redirecting would take a piped standard output's lines to the terminal.
    bar = Progress(console=console, transient=True, redirect_stdout=False)
    shown = bar if console.is_terminal else nullcontext()
    with activity(lambda: f"{description}: {done:,} of {total:,}"), shown:
        for item in bar.track(items, total, description=description):
            yield item
            done += 1


def with_byte_progress(
    chunks: Iterable[bytes], start: int, total: int | None, description: str
) -> Iterator[bytes]:
    """Pass on the chunks of a download, and show how many bytes have come, and how fast.

    Args:
        chunks: The rest of the file.
        start: How many bytes were here before.
        total: The file's size in bytes, if the server tells it.
        description: The bar's label.
    """
    console = Console(stderr=True)
    received = 0
    began = time.perf_counter()
    columns = description, BarColumn(), DownloadColumn(), TransferSpeedColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(description, total=total, completed=start)

    def describe() -> str:
        """Write the log's line on how much has arrived, and how fast."""
        of_total = f" of {size(total)}" if total else ""
        rate = received / (time.perf_counter() - began)
        return f"{description}: {size(start + received)}{of_total}, at {size(round(rate))}/s"

    with activity(describe), bar if console.is_terminal else nullcontext():
        for chunk in chunks:
            received += len(chunk)
            bar.advance(task, len(chunk))
            yield chunk
