"""Checks the `callbacks` setting, and builds the Lightning callbacks that it describes.

The setting maps a name to a callback's config: its class's import path under `_target_`, and its
constructor's arguments under the other keys.
"""

from collections.abc import Mapping
from typing import Annotated, Any

from lightning.pytorch import Callback
from pydantic import AfterValidator, BeforeValidator

from fednas.options import locate

CallbackConfigs = dict[str, dict[str, Any]]


def build_callbacks(configs: CallbackConfigs | None) -> list[Callback]:
    """Build new callbacks. Each fit gets its own, so none carries state between clients."""
    return [_build_callback(name, config) for name, config in (configs or {}).items()]


def _build_callback(name: str, config: Mapping[str, Any]) -> Callback:
    arguments = dict(config)
    callback_class = locate(str(arguments.pop("_target_", "")), Callback)
    try:
        return callback_class(**arguments)
    except Exception as error:
        raise ValueError(
            f"cannot make the callback {name!r} ({error}); check its arguments"
        ) from error


def _expand_short_forms(setting: Any) -> Any:
    """Turn the setting's short forms into configs by name.

    A list's entries are named by their positions, and a bare import path stands for a callback
    without arguments. Any other value is returned unchanged, for pydantic to refuse.
    """
    if isinstance(setting, list | tuple):
        setting = {str(position): entry for position, entry in enumerate(setting)}
    if not isinstance(setting, Mapping):
        return setting
    configs = {
        name: {"_target_": entry} if isinstance(entry, str) else entry
        for name, entry in setting.items()
    }
    return configs or None


def _check_buildable(configs: CallbackConfigs | None) -> CallbackConfigs | None:
    """Build the callbacks once, so that a bad config is refused before any training."""
    build_callbacks(configs)
    return configs


Callbacks = Annotated[
    CallbackConfigs | None, BeforeValidator(_expand_short_forms), AfterValidator(_check_buildable)
]
