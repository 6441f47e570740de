"""A model's card: all that it takes to rebuild the network and feed it, without the data."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_validator
from torch import nn

from fednas.data.files.scale import Bits, Decoding, Version, Window
from fednas.data.reader import Reader, Side
from fednas.errors import FedNASError
from fednas.models import baselines
from fednas.models.architecture import Dense, Partial, Sampled, SearchNetwork
from fednas.models.derived import DerivedNetwork
from fednas.models.nasbench201 import NasBenchNetwork
from fednas.models.resnet import resnet8, sub_resnet
from fednas.models.space import is_own
from fednas.models.spec import NetworkSpec, Norm
from fednas.models.timm_models import timm_network
from fednas.options import Count, CountOrZero, Options, Positive
from fednas.seeding import seeded_torch, stream
from fednas.spaces import genotype_text

# A card names code by these words, so that reading a stranger's card imports nothing.
NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "supernet": SearchNetwork,
    "derived": DerivedNetwork,
    "cnn": baselines.cnn,
    "resnet18": baselines.resnet18,
    "densenet201": baselines.densenet201,
    "resnet8": resnet8,
    "timm": timm_network,
    "resnet": sub_resnet,
    "nasbench201": NasBenchNetwork,
}
RELAXATIONS = {"dense": Dense, "partial": Partial, "sampled": Sampled}


class Untrusted(FedNASError):
    def __init__(self, target: object) -> None:
        super().__init__(
            f"This model needs {target!r:.200}, which is not part of FedNAS, and importing it "
            "runs its code. If you know that code, add --trust (in Python, trust=True)."
        )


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
        return Decoding(self.decoding, self.bits, self.window, self.scale)


class Network(Options):
    """What shapes a prediction. Drop path and the auxiliary head serve training alone."""

    name: str
    norm: Norm
    pretrained: bool | None = None  # whether it has the stem of ImageNet's weights
    channels: Annotated[Count, Field(le=1024)] | None = None
    cells: Annotated[Count, Field(le=200)] | None = None
    genotype: dict[str, Any] | None = None
    candidates: tuple[str, ...] | None = None
    relaxation: str | None = None
    arguments: dict[str, Any] | None = None  # from the model's YAML file


class Card(Options):
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    network: Network
    client: str | None = None  # None for a global model
    round: CountOrZero | None = None
    test_accuracy: float | None = None  # as the run reported it
    warnings: tuple[str, ...] = ()  # what its scores say against it

    @classmethod
    def of(
        cls,
        make: Callable[[], nn.Module],
        classes: tuple[str, ...],
        dataset: Reader,
        written: Mapping[str, Any] | None = None,
    ) -> Self:
        """The card of a blueprint's network. `written` holds the further keys of `model`."""
        assert isinstance(make, partial)
        given = inspect.signature(make.func).bind(*make.args, **make.keywords).arguments
        spec: NetworkSpec = make.args[0]
        arguments = {key: value for key, value in (written or {}).items() if key in make.keywords}
        given |= {key: make.keywords[key] for key in make.keywords.keys() - arguments}
        fields = {
            name: given[name] for name in Network.model_fields.keys() - arguments if name in given
        }
        fields |= {"arguments": arguments or None, "pretrained": spec.pretrained or None}
        if "genotype" in given:
            fields["genotype"] = genotype_text.to_json(given["genotype"])
        if "relaxation" in given:
            fields["relaxation"] = _name_of(given["relaxation"], RELAXATIONS)
        channels, (height, width) = spec.in_channels, spec.image_size
        mean, std = (v * (channels // len(v)) for v in (dataset.augment.mean, dataset.augment.std))
        bits = getattr(dataset, "bits", None)
        return cls(
            classes=classes,
            preprocessing=Preprocessing(
                channels=channels, height=height, width=width, mean=mean, std=std, bits=bits
            ),
            network=Network(name=_name_of(make.func, NETWORKS), norm=spec.norm, **fields),
        )

    def decoded_as(self, decoding: Decoding | None) -> Self:
        """With the way in which the run's images were read."""
        if decoding is None:
            return self
        kept = {"decoding": decoding.version, "window": decoding.window, "scale": decoding.scale}
        return self.model_copy(update={"preprocessing": self.preprocessing.model_copy(update=kept)})

    @classmethod
    def from_json(cls, fields: Any, path: Path) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"]))
            raise FedNASError(f"{path} is damaged ({where}: {fault['msg']}). Restore it.") from None

    def to_json(self) -> dict[str, Any]:
        fields = self.model_dump(mode="json", exclude=set() if self.warnings else {"warnings"})
        return fields | {"network": self.network.model_dump(mode="json", exclude_none=True)}

    def build(self, trust: bool = False) -> nn.Module:
        """The network, with weights still to be loaded."""
        network, images = self.network, self.preprocessing
        spec = NetworkSpec(
            images.channels, images.size, len(self.classes), network.norm, bool(network.pretrained)
        )
        not_arguments = {"name", "norm", "pretrained", "arguments"}
        arguments = network.model_dump(exclude=not_arguments, exclude_none=True)
        arguments |= network.arguments or {}
        if network.genotype is not None:
            arguments["genotype"] = genotype_text.from_json(network.genotype)
        if network.relaxation is not None:
            arguments["relaxation"] = _named(network.relaxation, RELAXATIONS, trust)
        cells = getattr(arguments.get("genotype"), "own_operations", ())
        for name in filter(is_own, (*arguments.get("candidates", ()), *cells)):
            _named(name, {}, trust)
        make = _named(network.name, NETWORKS, trust)
        try:
            with seeded_torch(stream(0, "unused weights")):  # spares the caller's generator
                return make(spec, **arguments)
        except (TypeError, ValueError, KeyError) as error:
            raise FedNASError(
                f"Cannot build the network {network.name!r} from its description: {error}."
            ) from error


def _name_of(code: Any, known: Mapping[str, Any]) -> str:
    names = (name for name, each in known.items() if each is code)
    return next(names, f"{code.__module__}.{getattr(code, '__qualname__', '')}")


def _named(name: str, known: Mapping[str, Any], trust: bool) -> Any:
    if name in known:
        return known[name]
    if not trust:
        raise Untrusted(name)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise FedNASError(f"Cannot import {name!r} ({error}). Check PYTHONPATH.") from error
