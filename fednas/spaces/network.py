"""A network's description as plain data, which can be sent to a client or stored with a model.

A genotype describes one architecture of a search space.
"""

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
from fednas.models.space import is_user_operation
from fednas.models.spec import NetworkSpec, Norm
from fednas.models.timm_models import timm_network
from fednas.options import Count, Options, checked_arguments, locate
from fednas.spaces import genotype_text

# The built-in networks, by short name. Any other name is an import path.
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
# The builders' arguments that a run fills in, and that a model's YAML file may not set.
SHAPED_BY_THE_RUN = ("channels", "cells", "candidates", "relaxation", "genotype")


def name_of(target: str, known: Mapping[str, Any] = CODE) -> str:
    """Return the short name in `known` for the code at import path `target`, or else the path."""
    code = locate(target)
    return next((name for name, built_in in known.items() if built_in is code), target)


def own_arguments(code: Any, written: Mapping[str, Any] | None) -> dict[str, Any]:
    """Check the extra keys of a model's YAML file against its builder's signature.

    Args:
        code: The function or class that builds the network.
        written: Those keys with their values, if any.

    Returns:
        The keyword arguments for `code`, converted to its annotated types.
    """
    if not written:
        return {}
    spec_parameter = list(inspect.signature(code).parameters)[:1]
    return checked_arguments(code, written, (*spec_parameter, *SHAPED_BY_THE_RUN))


class Network(Options):
    """All that is needed to build a network for prediction, except for its weights.

    Drop path and the auxiliary head serve only training, and so are not part of it.
    """

    name: str  # a key of CODE, or an import path
    norm: Norm
    pretrained: bool | None = None  # whether it has the stem of ImageNet's weights
    channels: Annotated[Count, Field(le=1024)] | None = None
    cells: Annotated[Count, Field(le=200)] | None = None
    genotype: dict[str, Any] | None = None  # as JSON
    candidates: tuple[str, ...] | None = None  # a supernet's operations
    relaxation: str | None = None  # how it mixes them: a key of RELAXATIONS, or an import path
    arguments: dict[str, Any] | None = None  # from the model's YAML file

    def imports(self) -> Iterator[str]:
        """Yield the import paths of the code from outside FedNAS that `build` would run."""
        if self.name not in CODE:
            yield self.name
        if self.relaxation and self.relaxation not in RELAXATIONS:
            yield self.relaxation
        genotype = genotype_text.from_json(self.genotype) if self.genotype else None
        operations = *(self.candidates or ()), *getattr(genotype, "own_operations", ())
        yield from filter(is_user_operation, operations)

    def build(self, spec: NetworkSpec, **for_training: Any) -> nn.Module:
        """Build the network, with random weights.

        Args:
            spec: The images' shape, the number of classes and the kind of norm.
            for_training: More arguments for its builder, such as `drop_path`.
        """
        arguments = self.model_dump(include=set(SHAPED_BY_THE_RUN), exclude_none=True)
        try:
            make = CODE.get(self.name) or locate(self.name)
            if self.genotype is not None:
                arguments["genotype"] = genotype_text.from_json(self.genotype)
            if self.relaxation:
                relaxation = RELAXATIONS.get(self.relaxation) or locate(self.relaxation)
                arguments["relaxation"] = relaxation
            return make(spec, **for_training | arguments | own_arguments(make, self.arguments))
        except (TypeError, ValueError, KeyError) as error:
            raise FedNASError(
                f"Cannot build the network {self.name!r} from its description: {error}."
            ) from error
