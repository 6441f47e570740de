"""Printing to standard output (`console`) and standard error (`errors`).

Messages quote users' text, such as file and class names, so none is read as markup.
"""

import logging
import re
from datetime import timedelta

from rich.console import Console, ConsoleRenderable, RenderHook
from rich.text import Text

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
# An attribute of a log record that the command prints with its final summary, and not at once.
IN_SUMMARY = "in_summary"
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _ReplaceControlCharacters(RenderHook):
    """A Rich hook that keeps any printed text from sending commands to the terminal."""

    def process_renderables(self, renderables: list[ConsoleRenderable]) -> list[ConsoleRenderable]:
        """Replace the control characters in each text that is about to be printed."""
        for text in renderables:
            if isinstance(text, Text):
                text.plain = CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text.plain)
        return renderables


console.push_render_hook(_ReplaceControlCharacters())
errors.push_render_hook(_ReplaceControlCharacters())


def duration(seconds: float) -> str:
    """Format a number of seconds as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


def printable(name: str) -> str:
    """Escape a name's line breaks and control characters, so that it prints on one line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in name)


class MessageHandler(logging.Handler):
    """A logging handler that shows FedNAS's log records to the user."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print a record: warnings and errors to standard error, the rest to standard output."""
        if getattr(record, IN_SUMMARY, False):
            return
        if record.levelno < logging.WARNING:
            console.print(record.getMessage())
        else:
            errors.print(Text.assemble(("Warning: ", "yellow"), record.getMessage()))


def size(byte_count: float) -> str:
    """Format a number of bytes with three digits and a decimal unit, such as "1.25 MB"."""
    for unit in ("bytes", "KB", "MB", "GB"):
        if byte_count < 999.5:  # any more would round to 1000
            return f"{byte_count:.3g} {unit}"
        byte_count /= 1000
    return f"{byte_count:.3g} TB"
