"""Standard output and standard error. Names are never markup."""

import logging
from datetime import timedelta

from rich.console import Console
from rich.text import Text

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def printable(name: str) -> str:
    """A name that can neither break a line nor steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in name)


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
