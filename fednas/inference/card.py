"""A model's card: all that it takes to rebuild the network and to feed it, without the data.

A card is stored as model.json. The functions here make one from a run's `results` (the content of
results.json), its `roster` (the clients, or sites, with their numbers of images) and a `blueprint`
(the description of one network and how it is trained). The "common" or global model is the one
that all clients share, before any adapts it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import ValidationError, model_validator
from torch import nn

import fednas
from fednas.data.faults import format_names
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
# The fields that model.json leaves out where they are empty.
OPTIONAL = (
    *MEASURED,
    "warnings",
    "origin",
    "int8",
    "licence",
    "not_tested",
    "operating_point",
    "private",
    "unfamiliar",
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
    """How an image becomes a network's input: resized, and then (pixel / 255 - mean) / std."""

    channels: Count
    height: Side
    width: Side
    mean: tuple[float, ...]
    std: tuple[Positive, ...]
    bits: Bits | None = None  # in use in 16-bit files
    decoding: Version = 1  # the version of the rules by which files are read
    window: Window | None = None  # the values that are black and white, in every deep image
    scale: Window | None = None  # the same, but only in those that do not say so themselves
    stored: tuple[Side, Side] | None = None  # the dataset's size, if the network takes another
    fit: Fit = "crop"
    frame: Frame | None = None  # that is read of a volume or a clip

    @model_validator(mode="after")
    def _require_number_per_channel(self) -> Self:
        """Refuse a `mean` or `std` that does not have one number for each channel."""
        if not len(self.mean) == len(self.std) == self.channels:
            raise ValueError("mean and std need one number for each channel")
        return self

    @property
    def size(self) -> tuple[int, int]:
        """The height and the width that the network takes, in pixels."""
        return self.height, self.width

    @property
    def file_decoding(self) -> Decoding:
        """The rules by which an image file becomes pixels of 8 bits for this model."""
        return Decoding(self.decoding, self.bits, self.window, self.scale, self.fit, self.frame)


class Card(Options):
    """The description of one trained model: its classes, its input, its network and its record."""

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
    def _require_positive_class(self) -> Self:
        """Refuse a decision threshold for a class that the model does not have."""
        if self.operating_point and self.operating_point.positive not in self.classes:
            raise ValueError("the operating point is for none of its classes")
        return self

    @property
    def owner(self) -> str:
        """Whose model it is, in words for a message."""
        return "the global model" if self.client is None else f"the model of client {self.client!r}"

    @property
    def network_text(self) -> str:
        """The network's name. For a pretrained backbone, with its input size and its exit."""
        network = self.network
        if network.name == "backbone" and network.genotype:
            return network_text(network.genotype)
        return network.name

    @property
    def untested_note(self) -> str | None:
        """A sentence that names the classes without test images, or None if there are none."""
        if not self.not_tested:
            return None
        names = format_names(self.not_tested)
        return f"These classes were not tested, as no test image has them: {names}."

    @classmethod
    def from_json(cls, fields: Any, path: Path) -> Self:
        """Make a card from parsed JSON. `path` is the file it came from, which an error names."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise FedNASError(f"{path} is damaged ({key}: {first['msg']}). Restore it.") from None

    def to_json(self) -> dict[str, Any]:
        """Return the card as JSON values, without the optional fields that are empty."""
        empty = {name for name in OPTIONAL if not getattr(self, name)}
        fields = self.model_dump(mode="json", exclude=empty)
        if not self.preprocessing.stored:
            del fields["preprocessing"]["stored"]
        return fields | {"network": self.network.model_dump(mode="json", exclude_none=True)}

    def stored(self) -> dict[str, Any]:
        """Return the content of model.json, with its versions but without its files' checksums."""
        fields = {"format": FORMAT, "fednas": fednas.__version__} | self.to_json()
        if self.untested_note:
            fields["note"] = self.untested_note
        return fields

    def build(self, trust: bool = False) -> nn.Module:
        """Build the network, with its weights still to be loaded.

        Args:
            trust: Whether the card may name Python code that is not part of FedNAS.
        """
        network = self.network
        foreign_code = list(network.imports())
        if foreign_code and not trust:
            raise Untrusted(foreign_code[0])
        steps = self.preprocessing
        is_pretrained = bool(network.pretrained)
        spec = NetworkSpec(
            steps.channels, steps.size, len(self.classes), network.norm, is_pretrained
        )
        with seeded_torch(stream(0, "unused weights")):  # spares the caller's generator
            return network.build(spec)


def client_card(blueprint: "Blueprint", roster: Roster, results: Scores, index: int) -> Card:
    """Describe the model that serves client number `index`: its own, or else the common one."""
    if not is_personalized(results):
        return common_card(blueprint, roster, results, index)
    client = results["clients"][index]
    facts = {
        "client": client["id"],
        "test_accuracy": client.get("test_accuracy"),
        "not_tested": _untested_classes(roster, [roster.clients[index]]),
        "warnings": tuple(sanity.model_warnings(results, index)),
    }
    return _make_card(blueprint, roster, results, index, facts)


def common_card(
    blueprint: "Blueprint", roster: Roster, results: Scores, holder: int | None = None
) -> Card:
    """Describe the model that the clients share, before any adapts it.

    Args:
        holder: The number of the client that gets the card, or None for the coordinator's.
    """
    if results["genotype"] is None and blueprint.network.genotype:
        # Clients have different networks, so the run's scores are not this one's.
        return _make_card(blueprint, roster, results, holder, {})
    accuracy_key = "unadapted_test_accuracy" if is_personalized(results) else "test_accuracy"
    entries = results["clients"]
    seen_clients = [client for client in roster.clients if not entries[client.index].get("unseen")]
    facts = {
        "test_accuracy": results.get(accuracy_key),
        "not_tested": _untested_classes(roster, [*seen_clients, *roster.testers]),
        "warnings": (*sanity.model_warnings(results, None), *_coverage_warnings(results)),
    }
    return _make_card(blueprint, roster, results, holder, facts)


def is_personalized(results: Scores) -> bool:
    """Tell whether each client of a run ends with a model of its own."""
    if "personalized" in results:
        return results["personalized"]
    return any("test_accuracy" in client for client in results["clients"])  # of an earlier release


def is_private(results: Scores) -> bool:
    """Tell whether a run has an ε. Its models then carry no score or checksum, as ε covers none."""
    return "epsilon" in results


def licence_warnings(hub_weights: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """Yield a warning for each set of pretrained weights whose licence forbids commercial use.

    Args:
        hub_weights: The revision and the licence of the weights, by the architecture's name.
    """
    for architecture, facts in hub_weights.items():
        if pretrained.forbids_commercial_use(facts["licence"]):
            yield (
                f"The weights of {architecture} have the licence {facts['licence']}, which forbids "
                "commercial use. That holds for models made from them too."
            )


def _make_card(
    blueprint: "Blueprint",
    roster: Roster,
    results: Scores,
    holder: int | None,
    facts: Mapping[str, Any],
) -> Card:
    """Make the card of one of a run's models, with the fields that all of them have.

    Args:
        holder: The number of the client that gets the card, or None for the coordinator's.
        facts: Further fields of the card, such as its client and its test accuracy.
    """
    fields = {**facts, "round": results["selected_round"], "origin": results["origin"]}
    if is_private(results):
        fields |= WITHIN_EPSILON
    architecture = blueprint.weights.architecture if blueprint.weights else None
    if hub_weights := results.get("hub_weights", {}).get(architecture):
        fields["licence"] = hub_weights["licence"]
    measured_clients = [
        client
        for client in results["clients"]
        if facts.get("client") in (None, client["id"])
        and "latency_ms" in client
        and client["genotype"] == blueprint.network.genotype
    ]
    if measured_clients:  # a global model states its slowest client's
        fields |= {name: max(client[name] for client in measured_clients) for name in MEASURED}
    preprocessing = _describe_preprocessing(blueprint, roster, holder)
    return Card(
        classes=roster.classes, preprocessing=preprocessing, network=blueprint.network, **fields
    )


def _describe_preprocessing(
    blueprint: "Blueprint", roster: Roster, holder: int | None
) -> Preprocessing:
    """Describe how images were prepared for a network.

    Args:
        holder: The number of a client, whose own way of decoding files then applies, or None.
    """
    site_decoding = None if holder is None else roster.clients[holder].decoding
    decoding = asdict(site_decoding or roster.decoding or Decoding())
    version = decoding.pop("version")
    height, width = blueprint.spec.image_size
    mean = blueprint.augment.mean
    std = blueprint.augment.std
    return Preprocessing(
        **decoding,
        decoding=version,
        channels=roster.channels,
        height=height,
        width=width,
        stored=None if roster.image_size == (height, width) else roster.image_size,
        # A single number stands for every channel.
        mean=mean * (roster.channels // len(mean)),
        std=std * (roster.channels // len(std)),
    )


def _untested_classes(roster: Roster, sites: Sequence[Member]) -> tuple[str, ...]:
    """List the run's classes of which none of those `sites` has a test image."""
    _, _, test_counts = np.sum([site.counts for site in sites], 0)
    pairs = zip(roster.classes, test_counts, strict=True)
    return tuple(name for name, count in pairs if not count)


def _coverage_warnings(results: Scores) -> Iterator[str]:
    """Yield a warning if the common model's test accuracy lacks sites, without naming them."""
    of_all = f"of its {len(results['clients'])} sites"
    if "test_accuracy" in results.get(PARTIAL, ()):
        missed = len(results["unscored"])
        yield f"This model has no test accuracy, as {missed} {of_all} missed the scoring."
    elif withheld := len(results.get("withheld_scores", ())):
        yield f"This model's test accuracy lacks {withheld} {of_all}, for too few test images."
