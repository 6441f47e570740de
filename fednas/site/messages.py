"""The form of all messages between the coordinator and a site: a JSON header, and a payload.

The coordinator sends tasks, and a site sends answers. The payload holds named arrays, as
safetensors. A task's class also carries it out at the site, which finds that class by its `kind`.
A `Layout` gives the names, shapes and types of tensors that lie in one flat vector.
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
Reference = Annotated[str, Field(pattern=r"^[0-9]{1,9}-[0-9a-f]{64}$")]  # ROUND-CHECKSUM

START = "start:"  # in a payload, marks initial weights that a site cannot build by itself
LARGEST_COUNT = 2**63
# Ends the message of a site that refuses a task.
REFUSAL_ADVICE = "This site has refused. Show this message to the person who runs `fednas serve`."

TASK_TYPES: dict[str, type["Task"]] = {}  # by kind; a class enters as it is defined


class Message(NamedTuple):
    """A task or an answer, as the bytes that are sent."""

    header: bytes  # JSON
    payload: bytes  # safetensors

    @property
    def nbytes(self) -> int:
        """The size of the header and the payload together."""
        return len(self.header) + len(self.payload)


class Answer(Options):
    """The JSON header of a site's answer. `study/disclosure.py` tells sites of every field."""

    macs: Annotated[CountOrZero, Field(lt=LARGEST_COUNT)] = (
        0  # the multiply-adds that the task took
    )
    finite: bool = True  # False, and no values, if training diverged
    withheld: bool = False  # True, and no values, if they would cover too few images
    personal: Reference | None = None  # names the personal tensors that the site has stored


Result = tuple[Answer, Arrays | Addend]


class Task(Options):
    """The JSON header of something that the coordinator asks of one site."""

    answer: ClassVar[type[Answer]] = Answer  # the class of its answer

    kind: str
    site: CountOrZero  # the site's number
    stage: StageName  # the phase of the run
    round: CountOrZero

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        """Register each subclass that declares a `kind` of its own, so that it can be parsed."""
        if "kind" in vars(cls).get("__annotations__", ()):
            TASK_TYPES[cls.model_fields["kind"].default] = cls

    def perform(self, worker: "Worker", arrays: Arrays) -> Result:
        """Carry the task out at its site.

        Args:
            worker: Gives access to the site's images, folder and learners.
            arrays: The task's payload.

        Returns:
            The answer's header, and either its arrays or the site's contribution to a sum.
        """
        raise NotImplementedError

    def imports(self) -> Iterator[str]:
        """Return the import paths of the code that the task would load. A plain task has none."""
        return iter(())


class SiteStart(Options):
    """Names initial weights that a site has stored in an earlier stage, and has never sent."""

    stage: StageName
    reference: Reference


class Work(Task):
    """A task that runs a network. Its payload holds the global tensors, if there are any yet.

    Attributes:
        blueprint: How to build the network and its learner.
        personal: Names the personal tensors to start from, which the site has stored.
        site_start: Names initial weights at the site, for when it has no personal tensors yet.
        max_images: For a trial of a search's candidate, the most training images to use. Such a
            task stores nothing.
        masked_as: The name of the masked sum that its values go into, under secure aggregation.
    """

    # Whether its answer holds more than scores, and so must be masked under secure aggregation.
    needs_masks: ClassVar[bool] = False

    blueprint: Blueprint
    personal: Reference | None = None
    site_start: SiteStart | None = None
    max_images: Count | None = None
    masked_as: SumName | None = None

    def imports(self) -> Iterator[str]:
        """Yield the import paths of the code that building and training its learner would load."""
        return self.blueprint.imports()


class _Kind(BaseModel):
    """Reads only the `kind` of a task's header."""

    kind: str


def parse_task(header: bytes) -> Task:
    """Parse a task's JSON header. Raises ValidationError, or KeyError for an unknown kind."""
    return TASK_TYPES[_Kind.model_validate_json(header).kind].model_validate_json(header)


def answer_message(answer: Answer, arrays: Arrays) -> Message:
    """Encode an answer and its arrays for sending, without the fields that have their defaults."""
    return Message(answer.model_dump_json(exclude_defaults=True).encode(), packed(arrays))


def packed(arrays: Arrays) -> bytes:
    """Encode named arrays as safetensors."""
    # safetensors would ignore the strides of an array that is not in C order.
    return safetensors.numpy.save({name: np.asarray(arrays[name], order="C") for name in arrays})


def unpacked(payload: bytes) -> dict[str, np.ndarray]:
    """Decode safetensors into named arrays."""
    return safetensors.numpy.load(payload)


def as_arrays(tensors: Tensors, expected: Layout) -> dict[str, np.ndarray]:
    """Turn tensors into a payload's arrays: one flat vector if possible, or else one for each.

    Args:
        tensors: What to send.
        expected: The layout that the receiver knows. Only tensors of that layout go as one vector.
    """
    if tensors.layout == expected:
        return {f"flat:{expected.checksum}": tensors.flat.numpy()}
    return tensors.arrays()


def as_tensors(arrays: Arrays, expected: Layout) -> Tensors | None:
    """Read the tensors that a payload holds as one flat vector of the expected layout.

    Returns None if it has no such vector, and raises ValueError for a wrong size or type.
    """
    flat = arrays.get(f"flat:{expected.checksum}")
    if flat is None:
        return None
    values = torch.from_numpy(flat)
    if values.shape != (sum(expected.sizes),) or values.dtype != expected.flat_dtype:
        raise ValueError("its tensors have the wrong size or type")
    return Tensors(expected, values)


def checked_array(arrays: Arrays, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return the named array of a payload.

    Raises ValueError unless it has that shape and dtype, and is finite.
    """
    array = arrays[name]
    if array.shape != shape or array.dtype != dtype:
        raise ValueError("its arrays have the wrong size or type")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError("its values are not finite")
    return array


NOTHING = packed({})  # the payload without arrays
