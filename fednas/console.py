"""Standard output and standard error. Names are never markup."""

from datetime import timedelta

from rich.console import Console

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def printable(name: str) -> str:
    """A name that can neither break a line nor steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in name)
