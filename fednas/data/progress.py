"""Progress of long work on files: a bar in a terminal, and a line now and then in a log."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track

SECONDS_BETWEEN_LINES = 30

Item = TypeVar("Item")
log = logging.getLogger(__name__)


def with_progress(items: Iterable[Item], total: int, work: str) -> Iterator[Item]:
    console = Console(stderr=True)
    if console.is_terminal:
        yield from track(items, work, total, console=console, transient=True)
        return
    last_line = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("%s: %s of %s", work, f"{done:,}", f"{total:,}")
