"""What a network costs, and what it may cost."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import Any, Self

from fednas.errors import FedNASError, choose_from
from fednas.options import Count, Options, Positive

AMOUNT = re.compile(r"([\d.]+(?:e[+-]?\d+)?)\s*(mmac|mb|ms)?", re.IGNORECASE)
LARGEST = 1e12  # of any unit
UNITS = {
    "macs": "multiply-accumulates",
    "parameters": "parameters",
    "megabytes": "MB",
    "latency_ms": "ms",
}

# Each measure's unit, and a thousandth of that.
WRITTEN = {"macs": ("MMAC", 1000), "megabytes": ("MB", 0.001), "latency_ms": ("ms", 0.001)}


class Cost(Options):
    """For one image. As a budget, it limits the measures that it has."""

    macs: Count | None = None
    parameters: Count | None = None
    megabytes: Positive | None = None  # of the exported file
    latency_ms: Positive | None = None  # of that file, under ONNX Runtime on one thread

    @classmethod
    def parsed(cls, written: Any, whole_macs: int) -> Self:
        """From amounts such as 20ms, 5MB and 50MMAC. A bare number is a share of `whole_macs`."""
        if isinstance(written, list | tuple):
            return cls.tightest([cls.parsed(each, whole_macs) for each in written])
        if not (found := AMOUNT.fullmatch(str(written).strip())):
            raise ValueError(f"{written!r} is no amount")
        number, unit = float(found[1]), (found[2] or "").lower()
        if not 0 < number <= (LARGEST if unit else 1):
            raise ValueError(f"{written!r} is out of range")
        if unit in ("ms", "mb"):
            return cls(latency_ms=number) if unit == "ms" else cls(megabytes=number)
        return cls(macs=max(1, round(number * 1e6) if unit else int(number * whole_macs)))

    @classmethod
    def tightest(cls, budgets: list[Self]) -> Self:
        """The budget that meets them all."""
        pairs = sorted((pair for each in budgets for pair in each.known().items()), reverse=True)
        return cls(**dict(pairs))

    def known(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    def excess(self, cost: "Cost") -> Iterator[str]:
        """The measures in which that cost is known to be over this budget."""
        return (name for name, most in self.known().items() if cost.known().get(name, 0) > most)

    def times_exceeded(self, cost: "Cost") -> float:
        """By that cost, in its worst measure."""
        return max((cost.known().get(x, 0) / most for x, most in self.known().items()), default=0)

    def raised_to(self, cost: "Cost") -> str:
        """The least budget with these measures that allows that cost, as it is written."""
        amounts = []
        for name, most in self.known().items():
            unit, scale = WRITTEN[name]
            amounts.append(
                f"{math.ceil(max(most, cost.known().get(name, 0)) / scale) / 1000:g}{unit}"
            )
        return amounts[0] if len(amounts) == 1 else f"[{','.join(amounts)}]"

    def __str__(self) -> str:
        amounts = ((name, round(each, 2)) for name, each in self.known().items())
        return ", ".join(f"{amount:,} {UNITS[name]}" for name, amount in amounts) or "no limit"


def as_written(budget: Any) -> Any:
    """One client's budget, checked, as the settings store it: a share, an amount, or several."""
    Cost.parsed(budget, 1)
    if isinstance(budget, list | tuple):
        return tuple(map(as_written, budget))
    return text if (text := str(budget).strip())[-1].isalpha() else float(text)


def budgets_of(written: Any, ids: Sequence[str], whole_macs: int) -> list[Cost]:
    """By client. A list goes to the clients in turn, unless each amount has its own unit."""
    if isinstance(written, Mapping):
        if unknown := sorted(written.keys() - set(ids)):
            raise FedNASError(
                f"search.budgets names {unknown[0]!r}, which is no client. Choose from "
                f"{choose_from(ids)}."
            )
        return [Cost.parsed(written.get(each, ()), whole_macs) for each in ids]
    budgets = [Cost.parsed(each, whole_macs) for each in written or ()]
    together, is_flat = Cost.tightest(budgets), tuple not in map(type, written or ())
    if is_flat and len(together.known()) == len(budgets):
        budgets = [together]
    if len(budgets) > len(ids):
        raise FedNASError(
            f"search.budgets has {len(budgets)} budgets for {len(ids)} clients. Remove some."
        )
    return list(islice(cycle(budgets), len(ids)))
