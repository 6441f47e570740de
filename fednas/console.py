"""Standard output and standard error. Names are never markup."""

import logging
import re
from datetime import timedelta

from rich.console import Console, ConsoleRenderable, RenderHook
from rich.text import Text

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
IN_SUMMARY = "in_summary"  # marks a record that the command prints with the result instead
STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Harmless(RenderHook):
    """No text steers the terminal, whichever message a name reaches it in."""

    def process_renderables(self, renderables: list[ConsoleRenderable]) -> list[ConsoleRenderable]:
        for each in renderables:
            if isinstance(each, Text):
                each.plain = STEERING.sub("\N{REPLACEMENT CHARACTER}", each.plain)
        return renderables


console.push_render_hook(_Harmless())
errors.push_render_hook(_Harmless())


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def printable(name: str) -> str:
    """A name that can neither break a line nor steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in name)


class MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, IN_SUMMARY, False):
            return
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
