"""What a network costs, and a client's budget, which is what it may cost.

A measure is one kind of cost, such as latency. Users write a budget as amounts with units, such as
20ms, 5MB or 50MMAC, or as a share of the largest network's multiply-accumulates (MACs).
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import Any, Self

from fednas.errors import FedNASError, choose_from
from fednas.options import Count, Options, Positive

AMOUNT = re.compile(r"([\d.]+(?:e[+-]?\d+)?)\s*(mmac|mb|ms)?", re.IGNORECASE)
LARGEST = 1e12  # the largest amount that is accepted, in any unit
# How each measure is called in messages.
UNITS = {
    "macs": "multiply-accumulates",
    "parameters": "parameters",
    "megabytes": "MB",
    "latency_ms": "ms",
}

# Each measure's unit in a budget, and a thousandth of that unit in the field's terms.
WRITTEN = {"macs": ("MMAC", 1000), "megabytes": ("MB", 0.001), "latency_ms": ("ms", 0.001)}


class Cost(Options):
    """A network's cost for one image, or a budget. A budget limits only the measures it has."""

    macs: Count | None = None
    parameters: Count | None = None
    megabytes: Positive | None = None  # of the exported file
    latency_ms: Positive | None = None  # of that file, under ONNX Runtime on one thread

    @classmethod
    def parse(cls, written: Any, whole_macs: int) -> Self:
        """Read a budget as a user wrote it, or raise ValueError.

        Args:
            written: An amount such as "20ms", a share such as 0.5, or a list that must all hold.
            whole_macs: The largest network's MACs, to which a share refers.
        """
        if isinstance(written, list | tuple):
            return cls.tightest([cls.parse(amount, whole_macs) for amount in written])
        match = AMOUNT.fullmatch(str(written).strip())
        if not match:
            raise ValueError(f"{written!r} is no amount")
        number = float(match[1])
        unit = (match[2] or "").lower()
        if not 0 < number <= (LARGEST if unit else 1):
            raise ValueError(f"{written!r} is out of range")
        if unit == "ms":
            return cls(latency_ms=number)
        if unit == "mb":
            return cls(megabytes=number)
        macs = round(number * 1e6) if unit == "mmac" else int(number * whole_macs)
        return cls(macs=max(1, macs))

    @classmethod
    def tightest(cls, budgets: list[Self]) -> Self:
        """Combine budgets into one that has the lowest limit of any of them, in each measure."""
        limits: dict[str, Any] = {}
        for budget in budgets:
            for name, limit in budget.known().items():
                limits[name] = min(limit, limits.get(name, limit))
        return cls(**limits)

    def known(self) -> dict[str, Any]:
        """Return the measures that are set, by name."""
        return self.model_dump(exclude_none=True)

    def excess(self, cost: "Cost") -> Iterator[str]:
        """Name the measures in which `cost` is known to be over this budget."""
        spent = cost.known()
        return (name for name, limit in self.known().items() if spent.get(name, 0) > limit)

    def times_exceeded(self, cost: "Cost") -> float:
        """Return the ratio of `cost` to this budget, in the measure where it is highest."""
        spent = cost.known()
        return max((spent.get(name, 0) / limit for name, limit in self.known().items()), default=0)

    def raised_to(self, cost: "Cost") -> str:
        """Raise this budget's limits just enough to allow `cost`, and write it, such as "21ms"."""
        amounts = []
        for name, limit in self.known().items():
            unit, thousandth = WRITTEN[name]
            needed = max(limit, cost.known().get(name, 0))
            amounts.append(f"{math.ceil(needed / thousandth) / 1000:g}{unit}")
        return amounts[0] if len(amounts) == 1 else f"[{','.join(amounts)}]"

    def __str__(self) -> str:
        """Describe the measures for a message, such as "1,000 multiply-accumulates, 2.5 MB"."""
        amounts = ((name, round(amount, 2)) for name, amount in self.known().items())
        return ", ".join(f"{amount:,} {UNITS[name]}" for name, amount in amounts) or "no limit"


def as_written(budget: Any) -> Any:
    """Check one client's budget, and return the form that the settings store.

    A share becomes a float, an amount with a unit stays text, and a list becomes a tuple of those.
    """
    Cost.parse(budget, 1)
    if isinstance(budget, list | tuple):
        return tuple(map(as_written, budget))
    text = str(budget).strip()
    has_unit = text[-1].isalpha()
    return text if has_unit else float(text)


def budgets_of(written: Any, ids: Sequence[str], whole_macs: int) -> list[Cost]:
    """Return each client's budget, from the setting `search.budgets`.

    Args:
        written: None, budgets by client id, or a list. A list is dealt to the clients in turn,
            unless each amount in it has another unit. Then it is one budget for all.
        ids: The clients' ids.
        whole_macs: The largest network's MACs, to which a share refers.
    """
    if isinstance(written, Mapping):
        unknown = sorted(written.keys() - set(ids))
        if unknown:
            raise FedNASError(
                f"search.budgets names {unknown[0]!r}, which is not a client. Choose from "
                f"{choose_from(ids)}."
            )
        return [Cost.parse(written.get(client, ()), whole_macs) for client in ids]
    entries = written or ()
    budgets = [Cost.parse(entry, whole_macs) for entry in entries]
    together = Cost.tightest(budgets)
    is_flat = not any(isinstance(entry, tuple) for entry in entries)
    if is_flat and len(together.known()) == len(budgets):
        budgets = [together]
    if len(budgets) > len(ids):
        raise FedNASError(
            f"search.budgets has {len(budgets)} budgets for {len(ids)} clients. Remove some."
        )
    return list(islice(cycle(budgets), len(ids)))
