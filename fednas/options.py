"""The base of everything that is filled in from the configuration."""

import inspect
import pkgutil
from collections.abc import Container
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model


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


def checked_arguments(code: Any, given: Any, filled_in: Container[str]) -> dict[str, Any]:
    """Those that are given for a function or a class, checked against its annotations."""
    hints = get_type_hints(code.__init__ if inspect.isclass(code) else code, include_extras=True)
    fields: dict[str, Any] = {
        name: (hints.get(name, Any), ... if each.default is each.empty else each.default)
        for name, each in inspect.signature(code).parameters.items()
        if name not in filled_in and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    checked = create_model("Arguments", __base__=Options, **fields).model_validate(given)
    return {name: getattr(checked, name) for name in given}
