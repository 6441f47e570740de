"""Formats lists of problems for messages, and records warnings about data for a run's results."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

MAX_LINES = 20
MAX_NAMES = 8

Value = TypeVar("Value")
# While a dataset is being read, `warn` appends its messages to this list.
recorded_warnings: ContextVar[list[str] | None] = ContextVar("recorded_warnings", default=None)
log = logging.getLogger(__name__)


def format_lines(lines: Sequence[str], indent: str = "") -> str:
    """Join the first `MAX_LINES` lines, each after `indent`, and say how many more there are."""
    shown = list(lines[:MAX_LINES])
    if len(lines) > MAX_LINES:
        shown.append(f"... and {len(lines) - MAX_LINES:,} more.")
    return "\n".join(indent + line for line in shown)


def format_names(names: Iterable[str]) -> str:
    """List up to `MAX_NAMES` distinct names for use in a sentence, as in "'a', 'b' and 3 more"."""
    distinct = sorted(set(names))
    more = f" and {len(distinct) - MAX_NAMES:,} more" if len(distinct) > MAX_NAMES else ""
    return ", ".join(f"{name!r:.60}" for name in distinct[:MAX_NAMES]) + more


def warn(message: str, files: Sequence[str] = ()) -> None:
    """Log a warning about the data, and record it for the run's results.

    Args:
        message: What was found that affects the results.
        files: Lines about the files concerned. They are logged but never recorded, as a file's name
            may identify a patient.
    """
    log.warning("%s", f"{message}\n{format_lines(files, '  ')}" if files else message)
    recorded = recorded_warnings.get()
    if recorded is not None:
        recorded.append(message)


@contextmanager
def set_temporarily(variable: ContextVar[Value], value: Value) -> Iterator[Value]:
    """Set a context variable to `value` inside a `with` block, and restore it afterwards."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)
