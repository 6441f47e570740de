"""The `callbacks` key: Lightning callbacks, each written as a `_target_` and its arguments."""

from collections.abc import Mapping
from typing import Annotated, Any

from lightning.pytorch import Callback
from pydantic import AfterValidator, BeforeValidator

from fednas.options import locate

Written = dict[str, dict[str, Any]]


def built(written: Written | None) -> list[Callback]:
    """New ones for each fit, so that none carries anything from one client to the next."""
    return [_built(name, each) for name, each in (written or {}).items()]


def _built(name: str, written: Mapping[str, Any]) -> Callback:
    arguments = dict(written)
    kind = locate(str(arguments.pop("_target_", "")), Callback)
    try:
        return kind(**arguments)
    except Exception as error:
        raise ValueError(
            f"cannot make the callback {name!r} ({error}); check its arguments"
        ) from error


def _by_name(given: Any) -> Any:
    """A list will do too, and a bare `_target_` for one without arguments."""
    if isinstance(given, list | tuple):
        given = {str(place): each for place, each in enumerate(given)}
    if not isinstance(given, Mapping):
        return given
    named = {k: {"_target_": v} if isinstance(v, str) else v for k, v in given.items()}
    return named or None


def _buildable(written: Written | None) -> Written | None:
    built(written)
    return written


Callbacks = Annotated[Written | None, BeforeValidator(_by_name), AfterValidator(_buildable)]
