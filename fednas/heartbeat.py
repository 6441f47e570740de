"""In a pipe or a log file, where no bar can redraw itself, long work reports at a steady pace.

A thread does it, because one client's task or one request can take minutes.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from fednas.console import console, duration

SECONDS_BETWEEN_LINES = 20.0

_activities: list[tuple[Callable[[], str], float]] = []  # each with its start, the innermost last


@contextmanager
def activity(describe: Callable[[], str]) -> Iterator[None]:
    """The outermost activity keeps the pace, and the innermost says what is going on."""
    entry, ended = (describe, time.monotonic()), threading.Event()
    beat = None
    if not _activities and not console.is_terminal:
        beat = threading.Thread(target=_beat, args=(ended,), daemon=True)
        beat.start()
    _activities.append(entry)
    try:
        yield
    finally:
        ended.set()
        if entry in _activities:  # with any inner one that an abandoned generator has left open
            del _activities[_activities.index(entry) :]
        if beat:
            beat.join(timeout=1)  # and no longer, as a full pipe may hold it


def _beat(ended: threading.Event) -> None:
    with suppress(OSError):  # the reader of the pipe has left
        while not ended.wait(SECONDS_BETWEEN_LINES):
            for describe, started in _activities[-1:]:
                console.print(f"{describe()}  ({duration(time.monotonic() - started)} so far)")
