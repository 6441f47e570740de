"""Formats values as the text of a table's cell."""

from collections.abc import Mapping
from typing import Any

# The unit of each of a network's costs, by the cost's key in results.json.
UNITS = {"macs": "MACs", "parameters": "parameters", "megabytes": "MB", "latency_ms": "ms"}


def percent(fraction: float) -> str:
    """Format a fraction in percent, without the sign: 0.5 becomes "50.00"."""
    return f"{100 * fraction:.2f}"


def points(difference: float) -> str:
    """Format a difference of fractions in signed percentage points: 0.05 becomes "+5.00"."""
    return f"{100 * difference:+.2f}".replace("-", "−")


def integer(number: int) -> str:
    """Format a whole number with commas between the thousands."""
    return f"{number:,}"


def abbreviate(number: float) -> str:
    """Format a number with three digits and a metric prefix: 1,930,618 becomes "1.93 M"."""
    number = float(f"{number:.3g}")  # rounded first, so that 999,999 becomes 1 M
    for prefix, scale in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("K", 1e3)):
        if number >= scale:
            return f"{number / scale:g} {prefix}"
    return f"{number:g}"


def budget_text(budget: Mapping[str, float]) -> str:
    """Format a client's limits on its network's costs, keyed as `UNITS`, such as "8 MB, 5 ms"."""
    return ", ".join(
        f"{abbreviate(budget[cost])} {UNITS[cost]}" for cost in UNITS if cost in budget
    )


def fine_tuning_text(tuning_kept: str) -> str:
    """Format the kind of fine-tuning that a run kept, such as "lora". "head" is shown as "none"."""
    return tuning_kept.replace("head", "none")


def round_text(selected_round: int) -> str:
    """Format the selected round. Round 0 is the model from before any fine-tuning."""
    return integer(selected_round) if selected_round else "no fine-tuning"


def client_text(client: Mapping[str, Any]) -> str:
    """Give the id in a client's results, marked if the client was kept out of training."""
    return f"{client['id']} (unseen)" if client.get("unseen") else client["id"]
