"""The base of everything that is filled in from the configuration."""

import pkgutil
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Options(BaseModel):
    """Immutable, checked when made, and closed to unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Component(Options):
    """One choice of a config group. `_target_` names the class that does the work."""

    name: str = ""
    target: str = Field("", alias="_target_")


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


_NUMBER = BeforeValidator(_not_a_flag)
Count = Annotated[int, Field(gt=0), _NUMBER]
CountOrZero = Annotated[int, Field(ge=0), _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
BelowOne = Annotated[float, Field(ge=0, lt=1), _NUMBER]


def locate(target: str, base: type = object) -> Any:
    """Import what a `_target_` names."""
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"cannot import _target_ {target!r} ({error}); check the name and PYTHONPATH"
        ) from error
    if base is not object and not (isinstance(found, type) and issubclass(found, base)):
        raise ValueError(f"_target_ {target!r} must name a subclass of {base.__name__}")
    return found
