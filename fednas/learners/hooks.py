"""Checks what a user's hooks return, and converts it to the form that the run needs.

A hook is a method that a user's learner overrides, or a function that a setting names. Each check
takes the hook itself, only so that its error can name it. `Tensors` is a mapping of named tensors,
and a `Layout` lists their names, shapes and dtypes.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from fednas.errors import FedNASError
from fednas.tensors import Layout, Tensors

Hook = Callable[..., Any]


def wrong_result_error(hook: Hook, wanted: str, returned: object) -> FedNASError:
    """Make the error for a hook that `returned` a wrong value. `wanted` describes a right one."""
    return FedNASError(f"{hook.__qualname__} must give {wanted}, and gave {returned!r:.80}.")


def check_named_tensors(hook: Hook, returned: Any) -> Mapping[str, Tensor]:
    """Check that the hook `returned` a mapping from names to tensors, and return that."""
    if isinstance(returned, Mapping) and all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in returned.items()
    ):
        return returned
    raise wrong_result_error(hook, "tensors by name, as a dict or as Tensors", returned)


def as_tensors(hook: Hook, returned: Any, within: Layout | None = None) -> Tensors:
    """Convert what the hook `returned` to `Tensors`, or raise an error that names the hook.

    Args:
        within: The layout of the server's tensors. If it is given, each returned tensor must have
            a name and shape from it, and is cast to its dtype.
    """
    result = (
        returned
        if isinstance(returned, Tensors)
        else Tensors.of(check_named_tensors(hook, returned))
    )
    if within is None or result.layout == within:
        return result
    allowed_shapes = dict(zip(within.names, within.shapes, strict=True))
    for name, shape in zip(result, result.layout.shapes, strict=True):
        if allowed_shapes.get(name) != shape:
            raise FedNASError(
                f"{hook.__qualname__} gives {name!r:.80}, which the server lacks in that shape. "
                "Add it in initial_shared. To send another form, write compress and decompress."
            )
    layout = within.part(result)
    return Tensors(layout, result.flat.to(layout.flat_dtype))


def as_numbers(hook: Hook, returned: Any) -> dict[str, float]:
    """Convert the mapping that the hook `returned` to Python numbers by name. Integers stay so."""
    try:
        return {
            str(name): value if isinstance(value, int) else float(value)
            for name, value in returned.items()
        }
    except (AttributeError, TypeError, ValueError) as error:
        raise wrong_result_error(hook, "numbers by name", returned) from error
