"""A model's card: all that it takes to rebuild the network and feed it, without the data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import ValidationError, model_validator
from torch import nn

import fednas
from fednas.data.faults import some
from fednas.data.files.frames import Frame
from fednas.data.files.scale import Bits, Decoding, Fit, Version, Window
from fednas.data.reader import Side
from fednas.errors import FedNASError, Untrusted
from fednas.evaluation.operating_point import OperatingPoint
from fednas.federation.coverage import PARTIAL
from fednas.federation.roster import Member, Roster
from fednas.models import pretrained
from fednas.models.spec import NetworkSpec
from fednas.options import Count, CountOrZero, Options, Positive
from fednas.report.sites import network_text
from fednas.seeding import seeded_torch, stream
from fednas.spaces.network import Network
from fednas.store import sanity
from fednas.store.sanity import Scores

if TYPE_CHECKING:  # it brings in Lightning, which predicting does not need
    from fednas.site.blueprint import Blueprint

FORMAT = 1
MEASURED = ("megabytes", "latency_ms")
OPTIONAL = (
    *("warnings", "origin", "int8", "licence", *MEASURED),
    *("not_tested", "operating_point", "private", "unfamiliar"),
)
# What a private model's card says in place of all that its ε does not cover.
WITHIN_EPSILON = {
    "private": True,
    "test_accuracy": None,
    "warnings": (),
    "origin": (),
    "not_tested": (),
}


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
    licence: str | None = None  # of the pretrained weights that it was made from
    not_tested: tuple[str, ...] = ()  # the classes that its test images lacked
    operating_point: OperatingPoint | None = None
    private: bool = False  # whether its run has an ε, so that nothing else from images may be added
    unfamiliar: str | None = None  # in an export: how it tells such images, or why it cannot

    @model_validator(mode="after")
    def _has_its_positive_class(self) -> Self:
        if self.operating_point and self.operating_point.positive not in self.classes:
            raise ValueError("the operating point is for none of its classes")
        return self

    @property
    def owner(self) -> str:
        return "the global model" if self.client is None else f"the model of client {self.client!r}"

    @property
    def network_text(self) -> str:
        network = self.network
        if network.name == "backbone" and network.genotype:
            return network_text(network.genotype)
        return network.name

    @property
    def doubts(self) -> list[str]:
        """Give its warnings, and one for the classes that were not tested."""
        untested = (
            f"These classes were not tested, as no test image has them: {some(self.not_tested)}."
        )
        return list(dict.fromkeys([*self.warnings, untested] if self.not_tested else self.warnings))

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
        if self.not_tested:
            fields["warnings"] = self.doubts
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


def card_of(
    blueprint: "Blueprint", roster: Roster, results: Scores, holder: int | None, **facts: Any
) -> Card:
    """Describe a run's model.

    Args:
        holder: The client that gets the card, so that it reads new images as it read its own.
        facts: Further fields of the card.
    """
    site_decoding = None if holder is None else roster.clients[holder].decoding
    channels, (height, width), augment = (
        roster.channels,
        blueprint.spec.image_size,
        blueprint.augment,
    )
    steps: dict[str, Any] = asdict(site_decoding or roster.decoding or Decoding())
    steps |= {"decoding": steps.pop("version"), "height": height, "width": width}
    steps["stored"] = None if roster.image_size == (height, width) else roster.image_size
    mean, std = (each * (channels // len(each)) for each in (augment.mean, augment.std))
    facts["preprocessing"] = Preprocessing(**steps, channels=channels, mean=mean, std=std)
    facts |= {"round": results["selected_round"], "origin": results["origin"]}
    if is_private(results):
        facts |= WITHIN_EPSILON
    architecture = blueprint.weights.architecture if blueprint.weights else None
    if hub_weights := results.get("hub_weights", {}).get(architecture):
        facts["licence"] = hub_weights["licence"]
    served = [
        client
        for client in results["clients"]
        if facts.get("client") in (None, client["id"])
        and "latency_ms" in client
        and client["genotype"] == blueprint.network.genotype
    ]
    if served:  # a global model's slowest
        facts |= {name: max(client[name] for client in served) for name in MEASURED}
    return Card(classes=roster.classes, network=blueprint.network, **facts)


def client_card(blueprint: "Blueprint", roster: Roster, results: Scores, index: int) -> Card:
    """Describe the model that serves that client."""
    if not is_personalized(results):
        return common_card(blueprint, roster, results, index)
    client = results["clients"][index]
    facts = {"client": client["id"], "test_accuracy": client.get("test_accuracy")}
    facts["not_tested"] = _untested(roster, [roster.clients[index]])
    warnings = tuple(sanity.of_model(results, index))
    return card_of(blueprint, roster, results, index, **facts, warnings=warnings)


def common_card(
    blueprint: "Blueprint", roster: Roster, results: Scores, holder: int | None = None
) -> Card:
    """Describe the model that clients share, before any adapts it."""
    if results["genotype"] is None and blueprint.network.genotype:  # it serves only some of them
        return card_of(blueprint, roster, results, holder)
    accuracy = results.get(
        "unadapted_test_accuracy" if is_personalized(results) else "test_accuracy"
    )
    warnings = (*sanity.of_model(results, None), *_coverage_warnings(results))
    seen = (x for x in roster.clients if not results["clients"][x.index].get("unseen"))
    facts = {"test_accuracy": accuracy, "not_tested": _untested(roster, [*seen, *roster.testers])}
    return card_of(blueprint, roster, results, holder, **facts, warnings=warnings)


def _untested(roster: Roster, sites: Sequence[Member]) -> tuple[str, ...]:
    tested = np.sum([site.counts[2] for site in sites], 0)
    return tuple(name for name, images in zip(roster.classes, tested, strict=True) if not images)


def _coverage_warnings(results: Scores) -> Iterator[str]:
    """A card names no other site."""
    of_all = f"of its {len(results['clients'])} sites"
    if "test_accuracy" in results.get(PARTIAL, ()):
        missed = len(results["unscored"])
        yield f"This model has no test accuracy, as {missed} {of_all} missed the scoring."
    elif withheld := len(results.get("withheld_scores", ())):
        yield f"This model's test accuracy lacks {withheld} {of_all}, for too few test images."


def is_personalized(results: Scores) -> bool:
    """Tell whether each client of a run ends with a model of its own."""
    return results.get("personalized", any("test_accuracy" in x for x in results["clients"]))


def is_private(results: Scores) -> bool:
    """Tell whether a run has an ε. Its models then carry no score or checksum, as ε covers none."""
    return "epsilon" in results


def licence_warnings(hub_weights: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    for architecture, facts in hub_weights.items():
        if pretrained.forbids_commercial_use(facts["licence"]):
            yield (
                f"The weights of {architecture} have the licence {facts['licence']}, which forbids "
                "commercial use. That holds for models made from them too."
            )
