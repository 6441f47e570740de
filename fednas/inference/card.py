"""A model's card: all that it takes to rebuild the network and feed it, without the data."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import ValidationError, model_validator
from torch import nn

import fednas
from fednas.data.files.frames import Frame
from fednas.data.files.scale import Bits, Decoding, Fit, Version, Window
from fednas.data.reader import Side
from fednas.errors import FedNASError, Untrusted
from fednas.federation.roster import Roster
from fednas.models.spec import NetworkSpec
from fednas.options import Count, CountOrZero, Options, Positive
from fednas.seeding import seeded_torch, stream
from fednas.spaces.network import Network
from fednas.store import sanity
from fednas.store.sanity import Scores

if TYPE_CHECKING:  # it brings in Lightning, which predicting does not need
    from fednas.site.blueprint import Blueprint

FORMAT = 1
MEASURED = ("megabytes", "latency_ms")
OPTIONAL = ("warnings", "origin", "int8", *MEASURED)


class Preprocessing(Options):
    """An image is fitted to the size, and becomes (pixel / 255 - mean) / std."""

    channels: Count
    height: Side
    width: Side
    mean: tuple[float, ...]
    std: tuple[Positive, ...]
    bits: Bits | None = None  # in use in 16-bit files
    decoding: Version = 1
    window: Window | None = None  # the values that are black and white, in every deep image
    scale: Window | None = None  # the same, but only in those that do not say so themselves
    stored: tuple[Side, Side] | None = None  # a size that its images had first
    fit: Fit = "crop"
    frame: Frame | None = None  # that is read of a volume or a clip

    @model_validator(mode="after")
    def _one_number_a_channel(self) -> Self:
        if not len(self.mean) == len(self.std) == self.channels:
            raise ValueError("mean and std need one number for each channel")
        return self

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def of_files(self) -> Decoding:
        return Decoding(self.decoding, self.bits, self.window, self.scale, self.fit, self.frame)


class Card(Options):
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    network: Network
    client: str | None = None  # None for a global model
    round: CountOrZero | None = None
    test_accuracy: float | None = None  # as the run reported it
    warnings: tuple[str, ...] = ()  # what its scores say against it
    origin: tuple[dict[str, Any], ...] = ()  # the data and splits that it has met
    megabytes: Positive | None = None  # of its ONNX file
    latency_ms: Positive | None = None  # of that file, for one image on one thread
    int8: bool = False

    @classmethod
    def from_json(cls, fields: Any, path: Path) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"]))
            raise FedNASError(f"{path} is damaged ({where}: {fault['msg']}). Restore it.") from None

    def to_json(self) -> dict[str, Any]:
        fields = self.model_dump(mode="json", exclude={x for x in OPTIONAL if not getattr(self, x)})
        if not self.preprocessing.stored:
            del fields["preprocessing"]["stored"]
        return fields | {"network": self.network.model_dump(mode="json", exclude_none=True)}

    def stored(self) -> dict[str, Any]:
        """As model.json has it, less its files' checksums."""
        return {"format": FORMAT, "fednas": fednas.__version__} | self.to_json()

    def build(self, trust: bool = False) -> nn.Module:
        """The network, with weights still to be loaded."""
        network, images = self.network, self.preprocessing
        for name in () if trust else network.imports():
            raise Untrusted(name)
        shape = images.channels, images.size, len(self.classes)
        with seeded_torch(stream(0, "unused weights")):  # spares the caller's generator
            return network.build(NetworkSpec(*shape, network.norm, bool(network.pretrained)))


def card_of(blueprint: "Blueprint", roster: Roster, results: Scores, **facts: Any) -> Card:
    channels, (height, width), augment = (
        roster.channels,
        blueprint.spec.image_size,
        blueprint.augment,
    )
    steps: dict[str, Any] = asdict(roster.decoding or Decoding())
    steps |= {"decoding": steps.pop("version"), "height": height, "width": width}
    steps["stored"] = None if roster.image_size == (height, width) else roster.image_size
    mean, std = (each * (channels // len(each)) for each in (augment.mean, augment.std))
    facts["preprocessing"] = Preprocessing(**steps, channels=channels, mean=mean, std=std)
    facts |= {"round": results["selected_round"], "origin": results["origin"]}
    served = (x for x in results["clients"] if facts.get("client") in (None, x["id"]))
    if measured := [each for each in served if "latency_ms" in each]:  # a global model's slowest
        facts |= {name: max(each[name] for each in measured) for name in MEASURED}
    return Card(classes=roster.classes, network=blueprint.network, **facts)


def client_card(blueprint: "Blueprint", roster: Roster, results: Scores, index: int) -> Card:
    """Of the model that serves that client."""
    own = "test_accuracy" in (client := results["clients"][index])
    facts = {"client": client["id"] if own else None}
    facts["test_accuracy"] = (client if own else results)["test_accuracy"]
    facts["warnings"] = tuple(sanity.of_model(results, index if own else None))
    return card_of(blueprint, roster, results, **facts)
