"""Base classes and number types for everything that is filled in from the configuration.

As in Hydra, a `_target_` is the import path of a class or a function.
"""

import inspect
import pkgutil
from collections.abc import Container
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model


class Options(BaseModel):
    """A group of settings that is immutable, validated when made, and refuses unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Component(Options):
    """One choice of a config group. `_target_` names the class that does the work."""

    name: str = ""
    target: str = Field("", alias="_target_")


def _refuse_bool(value: object) -> object:
    """Raise for True and False, which pydantic would read as 1 and 0. Pass on any other value."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


_NUMBER = BeforeValidator(_refuse_bool)
Count = Annotated[int, Field(gt=0), _NUMBER]
CountOrZero = Annotated[int, Field(ge=0), _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
BelowOne = Annotated[float, Field(ge=0, lt=1), _NUMBER]


def locate(target: str, base: type = object) -> Any:
    """Import and return the object that a `_target_` names.

    Args:
        target: An import path, such as `package.module.Class` or `module:function`.
        base: If given, the object must be a subclass of this class.
    """
    try:
        imported = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"cannot import _target_ {target!r} ({error}); check the name and PYTHONPATH"
        ) from error
    if base is not object and not (isinstance(imported, type) and issubclass(imported, base)):
        raise ValueError(f"_target_ {target!r} must name a subclass of {base.__name__}")
    return imported


def checked_arguments(code: Any, arguments: Any, filled_in: Container[str]) -> dict[str, Any]:
    """Check a user's keyword arguments against the signature of a function or a class.

    Args:
        code: The function or class that will be called.
        arguments: A mapping from parameter names to the user's values.
        filled_in: The parameters that FedNAS supplies, which the user may not set.

    Returns:
        The user's arguments, converted to the annotated types. Defaults are not added.
    """
    hints = get_type_hints(code.__init__ if inspect.isclass(code) else code, include_extras=True)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(code).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name in filled_in or is_variadic:
            continue
        # To pydantic, a default of `...` means that the field is required.
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[name] = (hints.get(name, Any), default)
    checked = create_model("Arguments", __base__=Options, **fields).model_validate(arguments)
    return {name: getattr(checked, name) for name in arguments}
