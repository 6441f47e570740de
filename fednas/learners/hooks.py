"""What a user's hooks give: taken in any sensible form, or else refused with what is wanted."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from fednas.errors import FedNASError
from fednas.tensors import Layout, Tensors

Hook = Callable[..., Any]


def mistake(hook: Hook, wanted: str, given: object) -> FedNASError:
    return FedNASError(f"{hook.__qualname__} must give {wanted}, and gave {given!r:.80}.")


def named(hook: Hook, given: Any) -> Mapping[str, Tensor]:
    if isinstance(given, Mapping) and all(
        isinstance(name, str) and isinstance(each, Tensor) for name, each in given.items()
    ):
        return given
    raise mistake(hook, "tensors by name, as a dict or as Tensors", given)


def tensors(hook: Hook, given: Any, within: Layout | None = None) -> Tensors:
    """With `within`, they must be some of that layout's tensors, and they get its types."""
    found = given if isinstance(given, Tensors) else Tensors.of(named(hook, given))
    if within is None or found.layout == within:
        return found
    shapes = dict(zip(within.names, within.shapes, strict=True))
    for name, shape in zip(found, found.layout.shapes, strict=True):
        if shapes.get(name) != shape:
            raise FedNASError(
                f"{hook.__qualname__} gives {name!r:.80}, which the server lacks in that shape. "
                "Add it in initial_shared. To send another form, write compress and decompress."
            )
    part = within.part(found)
    return Tensors(part, found.flat.to(part.flat_dtype))


def numbers(hook: Hook, given: Any) -> dict[str, float]:
    try:
        return {str(name): x if isinstance(x, int) else float(x) for name, x in given.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise mistake(hook, "numbers by name", given) from error
