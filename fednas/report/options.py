"""What a report's reader decides: the row to compare with, and the keys that are tuned."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

# A method's constants, which change neither what it is nor what it costs.
CONSTANTS = (
    *("adapt_lr", "alpha_lr", "min_lr", "momentum", "weight_decay", "clip", "proximal"),
    *("search.alpha_weight_decay", "search.cost_weight", "retrain.drop_path"),
)
GROUPS_OF_CONSTANTS = ("baseline.", "server.")
COUNTS = ("_steps", "_epochs")
# At 0, each of these makes another method.
SWITCHES = ("alpha_lr", "proximal")


@dataclass(frozen=True)
class ReportOptions:
    against: str | None = None  # a row's number or label; the first row by default
    tune: tuple[str, ...] = ()
    apart: tuple[str, ...] = ()

    def tuned(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a run's settings, beside its learning rates, that validation may choose."""
        return {
            key: value
            for key, value in settings.items()
            if is_among(key, self.tune)
            or (_is_constant(key, value) and not is_among(key, self.apart))
        }


def is_among(key: str, names: Iterable[str]) -> bool:
    """A group's name stands for all its keys."""
    return any(f"{key}.".startswith(f"{name}.") for name in names)


def _is_constant(key: str, value: Any) -> bool:
    if key.startswith(GROUPS_OF_CONSTANTS):
        return type(value) in (int, float) and not key.endswith(COUNTS)
    return key in CONSTANTS


DEFAULTS = ReportOptions()
