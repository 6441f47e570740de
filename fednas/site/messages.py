"""The form of all that crosses between the coordinator and a site: checked JSON, and safetensors.

A task's class also carries it out. The site finds that class by the task's `kind`.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
import safetensors.numpy
import torch
from pydantic import BaseModel, Field

from fednas.options import Count, CountOrZero, Options
from fednas.site.addend import Addend
from fednas.site.blueprint import Blueprint
from fednas.tensors import Layout, Tensors

if TYPE_CHECKING:
    from fednas.site.worker import Worker

Arrays = Mapping[str, np.ndarray]
Criterion = Literal["accuracy", "balanced_accuracy", "last"]
# A site makes file names of these three, so none can be a path.
StageName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]{0,40}$")]
SumName = StageName
Reference = Annotated[str, Field(pattern=r"^[0-9]{1,9}-[0-9a-f]{64}$")]  # a round and a checksum

START = "start:"  # marks first weights that a site cannot build by itself
LARGEST_COUNT = 2**63

TASK_TYPES: dict[str, type["Task"]] = {}  # by kind; a class enters as it is defined


class Message(NamedTuple):
    header: bytes  # JSON
    payload: bytes  # safetensors

    @property
    def nbytes(self) -> int:
        return len(self.header) + len(self.payload)


class Answer(Options):
    """The JSON part of a site's answer. `study/disclosure.py` tells sites of every field."""

    macs: Annotated[CountOrZero, Field(lt=LARGEST_COUNT)] = 0  # that the task took
    finite: bool = True  # False, and no values, if training diverged
    withheld: bool = False  # True, and no values, if they would cover too few images
    personal: Reference | None = None  # to tensors that the site has kept


Result = tuple[Answer, Arrays | Addend]


class Task(Options):
    """Something that the coordinator asks of one site."""

    answer: ClassVar[type[Answer]] = Answer

    kind: str
    site: CountOrZero
    stage: StageName
    round: CountOrZero

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if "kind" in vars(cls).get("__annotations__", ()):
            TASK_TYPES[cls.model_fields["kind"].default] = cls

    def perform(self, worker: "Worker", arrays: Arrays) -> Result:
        """Carry the task out at its site. `arrays` is its payload."""
        raise NotImplementedError

    def imports(self) -> Iterator[str]:
        """List the code that carrying it out would import."""
        return iter(())


class SiteStart(Options):
    """Names first weights that a site has worked out in an earlier stage, and never sent."""

    stage: StageName
    reference: Reference


class Work(Task):
    """A task that runs a network. Its payload holds the global tensors, if there are any yet."""

    # Whether its answer holds more than scores, and so must be masked under secure aggregation.
    needs_masks: ClassVar[bool] = False

    blueprint: Blueprint
    personal: Reference | None = None
    site_start: SiteStart | None = None
    # For a candidate of a search: the most images of each split. Such work leaves nothing behind.
    max_images: Count | None = None
    masked_as: SumName | None = None  # the masked sum that its values go into

    def imports(self) -> Iterator[str]:
        return self.blueprint.imports()


class _Kind(BaseModel):
    kind: str


def parse_task(header: bytes) -> Task:
    """Read a task. Raises pydantic's ValidationError, or KeyError for an unknown kind."""
    return TASK_TYPES[_Kind.model_validate_json(header).kind].model_validate_json(header)


def answer_message(answer: Answer, arrays: Arrays) -> Message:
    return Message(answer.model_dump_json(exclude_defaults=True).encode(), packed(arrays))


def packed(arrays: Arrays) -> bytes:
    # safetensors would write a strided array's memory as it lies.
    return safetensors.numpy.save({name: np.asarray(arrays[name], order="C") for name in arrays})


def unpacked(payload: bytes) -> dict[str, np.ndarray]:
    return safetensors.numpy.load(payload)


def as_arrays(tensors: Tensors, expected: Layout) -> dict[str, np.ndarray]:
    """Prepare tensors to travel: as one vector if both sides know their layout, or else by name."""
    if tensors.layout == expected:
        return {f"flat:{expected.checksum}": tensors.flat.numpy()}
    return tensors.arrays()


def as_tensors(arrays: Arrays, expected: Layout) -> Tensors | None:
    """Read tensors that came as one vector of that layout. Gives None if they did not."""
    flat = arrays.get(f"flat:{expected.checksum}")
    if flat is None:
        return None
    values = torch.from_numpy(flat)
    if values.shape != (sum(expected.sizes),) or values.dtype != expected.flat_dtype:
        raise ValueError("its tensors have the wrong size or type")
    return Tensors(expected, values)


def checked_array(arrays: Arrays, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Take an array from a message. Raises ValueError unless it is as expected, and finite."""
    array = arrays[name]
    if array.shape != shape or array.dtype != dtype:
        raise ValueError("its arrays have the wrong size or type")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError("its values are not finite")
    return array


NOTHING = packed({})
