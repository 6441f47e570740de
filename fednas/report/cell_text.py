"""Numbers as a table shows them."""

from collections.abc import Mapping


def percent(share: float) -> str:
    return f"{100 * share:.2f}"


def points(difference: float) -> str:
    return f"{100 * difference:+.2f}".replace("-", "−")


def whole(number: int) -> str:
    return f"{number:,}"


def count(number: float) -> str:
    number = float(f"{number:.3g}")  # first, so that 999,999 becomes 1 M
    for unit, scale in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("K", 1e3)):
        if number >= scale:
            return f"{number / scale:g} {unit}"
    return f"{number:g}"


# What a network costs, by its name in results.json.
UNITS = {"macs": "MACs", "parameters": "parameters", "megabytes": "MB", "latency_ms": "ms"}


def limits(budget: Mapping[str, float]) -> str:
    return ", ".join(f"{count(budget[cost])} {UNITS[cost]}" for cost in UNITS if cost in budget)
