"""All that crosses between the coordinator and a site: checked JSON, and safetensors."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
import safetensors.numpy
import torch
from pydantic import Field, TypeAdapter

from fednas.options import Count, CountOrZero, NonNegative, Options
from fednas.site.blueprint import Blueprint
from fednas.site.tally import Tally
from fednas.tensors import Layout, Tensors

Arrays = Mapping[str, np.ndarray]
Criterion = Literal["accuracy", "balanced_accuracy", "last"]
# A site makes file names of these two, so neither can be a path.
StageName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]{0,40}$")]
Reference = Annotated[str, Field(pattern=r"^[0-9]{1,9}-[0-9a-f]{64}$")]  # a round and a checksum

START = "start:"  # marks first weights that a site cannot build by itself
NORMS = "norms:"  # marks BN's statistics, as a probe has measured them
OWN, FIRST = "own", "first"  # a site's own head on a backbone, and the one before any training
# What results.json says of a client without being told, as it does that client's accuracies.
KNOWN = {"id", "train", "val", "test", "unseen", "budget", "budget_macs", "majority_accuracy"}
ACCURACY = re.compile(r"(val|test|unadapted_test|alone_test)(_balanced)?_accuracy")
LARGEST_COUNT = 2**63


class Message(NamedTuple):
    header: bytes  # JSON
    payload: bytes  # safetensors

    @property
    def nbytes(self) -> int:
        return len(self.header) + len(self.payload)


class Answer(Options):
    macs: Annotated[CountOrZero, Field(lt=LARGEST_COUNT)] = 0  # that the task took


class Update(Answer):
    """Its payload is the trained tensors."""

    loss: float | None  # None, and nothing else, if training diverged
    logged: dict[str, float] = {}  # noqa: RUF012  # the learner's `self.log`
    personal: Reference | None = None  # to what the site has kept


class Scores(Answer):
    """Its payload is the histograms of the test scores."""

    val: Tally
    test: Tally
    unadapted_test: Tally | None = None
    alone_test: Tally | None = None  # with a head from the site's own images only
    # Of tuning, over validation images: the sum and the norm of the Brier score's falls, and hits.
    gain: tuple[float, NonNegative, float] | None = None
    description: dict[str, Any] = {}  # noqa: RUF012


class Receipt(Answer):
    found: bool


class Task(Options):
    answer: ClassVar[type[Answer]] = Answer

    site: CountOrZero
    stage: StageName
    round: CountOrZero


class Solving(Options):
    """How heads on a backbone are solved and judged."""

    images: tuple[CountOrZero, CountOrZero]  # for training, and for validation
    balanced: bool  # whether every class counts alike
    width: Count | None = None  # of a random projection, which takes the features' place


class Work(Task):
    """Its payload is the global tensors."""

    blueprint: Blueprint
    personal: Reference | None = None
    # For a candidate of a search: the most images of each split. Such work leaves nothing behind.
    sample: Count | None = None
    solving: Solving | None = None


class Train(Work):
    answer = Update

    kind: Literal["train"] = "train"
    selected: Reference | None = None  # older personal tensors that are still needed


class Score(Work):
    answer = Scores

    kind: Literal["score"] = "score"
    images: Literal["val", "held out", "all"] = "held out"
    personalize: bool = False
    keep_better: Criterion | None = None  # by which the global model may win over the adapted one
    stores: bool = False  # whether the site keeps the model that it scores
    selected: CountOrZero | None = None  # an earlier round whose model is still needed


class Probe(Work):
    """Answered by the sums of the network's features. Without a payload, it has its own weights."""

    kind: Literal["probe"] = "probe"
    measures_norms: bool
    val: bool  # whether to sum over validation images too


class Measure(Work):
    """Answered by the size and the latency of the exported network. No image is used."""

    kind: Literal["measure"] = "measure"


class Summarise(Work):
    """Answered by the sums of a backbone's features."""

    kind: Literal["summarise"] = "summarise"
    solving: Solving


class Judge(Work):
    """Answered by sums of errors: of the heads in its payload, or else of the site's own."""

    kind: Literal["judge"] = "judge"
    solving: Solving


class Check(Task):
    """Whether the site still has these personal tensors."""

    answer = Receipt

    kind: Literal["check"] = "check"
    references: tuple[Reference, ...]


class Adopt(Task):
    """The model that was scored in that round becomes the site's own, with this card."""

    answer = Receipt

    kind: Literal["adopt"] = "adopt"
    card: dict[str, Any]
    spare: CountOrZero | None = None  # a round that a longer run may select instead


AnyWork = Train | Score | Probe | Measure | Summarise | Judge
AnyTask = Annotated[AnyWork | Check | Adopt, Field(discriminator="kind")]
TASKS: TypeAdapter[AnyTask] = TypeAdapter(AnyTask)


def require_description(fields: Any) -> None:
    """Raises ValueError or TypeError unless they can go into a client's results."""
    json.dumps(fields, allow_nan=False)
    for name in fields:
        if name in KNOWN or ACCURACY.fullmatch(name):
            raise ValueError(f"the results have a field {name!r} already")
    if not (isinstance(macs := fields.get("macs", 0), int) and 0 <= macs < LARGEST_COUNT):
        raise ValueError("its macs are no count")


def packed(arrays: Arrays) -> bytes:
    # safetensors would write a strided array's memory as it lies.
    return safetensors.numpy.save({name: np.asarray(arrays[name], order="C") for name in arrays})


def unpacked(payload: bytes) -> dict[str, np.ndarray]:
    return safetensors.numpy.load(payload)


def as_arrays(tensors: Tensors, expected: Layout) -> dict[str, np.ndarray]:
    """Tensors whose layout both sides know go as one vector, and not as thousands of names."""
    if tensors.layout == expected:
        return {f"flat:{expected.checksum}": tensors.flat.numpy()}
    return tensors.arrays()


def as_tensors(arrays: Arrays, expected: Layout) -> Tensors | None:
    """None unless they came as one vector of that layout."""
    if (flat := arrays.get(f"flat:{expected.checksum}")) is None:
        return None
    values = torch.from_numpy(flat)
    if values.shape != (sum(expected.sizes),) or values.dtype != expected.flat_dtype:
        raise ValueError("its tensors have the wrong size or type")
    return Tensors(expected, values)


NOTHING = packed({})
