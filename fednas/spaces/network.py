"""A network as plain data, which a task or a model's card can carry."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

from pydantic import Field
from torch import nn

from fednas.errors import FedNASError
from fednas.models import baselines
from fednas.models.architecture import Dense, Partial, Sampled, SearchNetwork
from fednas.models.backbone import Backbone
from fednas.models.derived import DerivedNetwork
from fednas.models.nasbench201 import NasBenchNetwork
from fednas.models.resnet import resnet8, sub_resnet
from fednas.models.space import is_own
from fednas.models.spec import NetworkSpec, Norm
from fednas.models.timm_models import timm_network
from fednas.options import Count, Options, checked_arguments, locate
from fednas.spaces import genotype_text

# Our own code goes by these words. Any other name is something to import.
CODE: dict[str, Callable[..., nn.Module]] = {
    "supernet": SearchNetwork,
    "derived": DerivedNetwork,
    "cnn": baselines.cnn,
    "resnet18": baselines.resnet18,
    "densenet201": baselines.densenet201,
    "resnet8": resnet8,
    "timm": timm_network,
    "resnet": sub_resnet,
    "nasbench201": NasBenchNetwork,
    "backbone": Backbone,
}
RELAXATIONS = {"dense": Dense, "partial": Partial, "sampled": Sampled}
SHAPED_BY_THE_RUN = ("channels", "cells", "candidates", "relaxation", "genotype")


def name_of(target: str, known: Mapping[str, Any] = CODE) -> str:
    code = locate(target)
    return next((name for name, each in known.items() if each is code), target)


def own_arguments(code: Any, written: Mapping[str, Any] | None) -> dict[str, Any]:
    """The further keys of a model's YAML file, checked."""
    spec = list(inspect.signature(code).parameters)[:1] if written else []
    return checked_arguments(code, written, (*spec, *SHAPED_BY_THE_RUN)) if written else {}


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

    def imports(self) -> Iterator[str]:
        """The code from outside FedNAS that building it would run."""
        if self.name not in CODE:
            yield self.name
        if self.relaxation and self.relaxation not in RELAXATIONS:
            yield self.relaxation
        genotype = self.genotype and genotype_text.from_json(self.genotype)
        operations = *(self.candidates or ()), *getattr(genotype, "own_operations", ())
        yield from filter(is_own, operations)

    def build(self, spec: NetworkSpec, **for_training: Any) -> nn.Module:
        arguments = self.model_dump(include=set(SHAPED_BY_THE_RUN), exclude_none=True)
        try:
            make = CODE.get(self.name) or locate(self.name)
            if self.genotype is not None:
                arguments["genotype"] = genotype_text.from_json(self.genotype)
            if kind := self.relaxation:
                arguments["relaxation"] = RELAXATIONS.get(kind) or locate(kind)
            return make(spec, **for_training | arguments | own_arguments(make, self.arguments))
        except (TypeError, ValueError, KeyError) as error:
            raise FedNASError(
                f"Cannot build the network {self.name!r} from its description: {error}."
            ) from error
