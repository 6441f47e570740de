"""Many faults in one message, and the warnings about data that go into a run's results."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

MOST_LISTED = 20
MOST_NAMED = 8

Value = TypeVar("Value")
noted_warnings: ContextVar[list[str] | None] = ContextVar("noted", default=None)
log = logging.getLogger(__name__)


def listed(faults: Sequence[str], indent: str = "") -> str:
    more = [f"... and {len(faults) - MOST_LISTED:,} more."] if len(faults) > MOST_LISTED else []
    return "\n".join(indent + line for line in (*faults[:MOST_LISTED], *more))


def some(names: Iterable[str]) -> str:
    """For use inside a sentence."""
    distinct = sorted(set(names))
    more = f" and {len(distinct) - MOST_NAMED:,} more" if len(distinct) > MOST_NAMED else ""
    return ", ".join(f"{name!r:.60}" for name in distinct[:MOST_NAMED]) + more


def warn(message: str, files: Sequence[str] = ()) -> None:
    """Of what bears on the result. `files` are only logged, as their names may be patients'."""
    log.warning("%s", f"{message}\n{listed(files, '  ')}" if files else message)
    if (noted := noted_warnings.get()) is not None:
        noted.append(message)


@contextmanager
def holding(variable: ContextVar[Value], value: Value) -> Iterator[Value]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)
