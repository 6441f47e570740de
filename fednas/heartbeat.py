"""Progress lines for long work, when the output is a pipe or a log file and no bar can redraw.

A thread prints them at a steady pace, because one client's task or one request can take minutes.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from fednas.console import console, duration

SECONDS_BETWEEN_LINES = 20.0

# The open activities as (describe, start time), with the innermost last.
_activities: list[tuple[Callable[[], str], float]] = []


@contextmanager
def activity(describe: Callable[[], str]) -> Iterator[None]:
    """Print a progress line at regular intervals while the block runs, unless on a terminal.

    Activities may nest. The outermost one runs the thread, and the innermost one supplies the text.

    Args:
        describe: Returns a few words on what is being done now.
    """
    entry = (describe, time.monotonic())
    ended = threading.Event()
    printer = None
    if not _activities and not console.is_terminal:
        printer = threading.Thread(target=_print_progress_until, args=(ended,), daemon=True)
        printer.start()
    _activities.append(entry)
    try:
        yield
    finally:
        ended.set()
        if entry in _activities:
            # This also closes any inner activity that an abandoned generator has left open.
            del _activities[_activities.index(entry) :]
        if printer:
            printer.join(timeout=1)  # a full pipe may block the thread for good


def _print_progress_until(ended: threading.Event) -> None:
    """Print the innermost activity and its elapsed time at each interval, until `ended` is set."""
    with suppress(OSError):  # the reader of the pipe has left
        while not ended.wait(SECONDS_BETWEEN_LINES):
            # A slice, because another thread may empty the list at any moment.
            for describe, started in _activities[-1:]:
                console.print(f"{describe()}  ({duration(time.monotonic() - started)} so far)")
