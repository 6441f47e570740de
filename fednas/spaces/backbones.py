"""Pretrained networks of timm: an architecture, an input size and an exit."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import torch

from fednas.errors import FedNASError
from fednas.models import timm_models
from fednas.models.backbone import EXITS, Backbone, patch_size
from fednas.models.size import count_macs, count_parameters
from fednas.models.spec import NetworkSpec
from fednas.spaces.budget import Cost
from fednas.spaces.choices import Choice, Choices
from fednas.spaces.space import Point, Space

EARLY, LAST = EXITS


class Facts(NamedTuple):
    cost: Cost  # what can be counted
    features: int


@dataclass
class Backbones(Space):
    network = Backbone

    architectures: Sequence[str] = ()
    sizes: Sequence[int] = ()
    max_macs: int = 0
    _fault: str = ""  # of the last network that failed
    _facts: dict[Choices, Facts | None] = field(default_factory=dict, repr=False)

    @property
    def decisions(self) -> dict[str, Sequence[Choice]]:
        return {"architecture": self.architectures, "size": sorted(self.sizes), "exit": EXITS}

    def genotype(self, point: Point) -> Choices:
        text = f"{point['architecture']} at {point['size']} px"
        pairs = tuple((name, point[name]) for name in self.decisions)
        return Choices(self.name, pairs, text + ", ending early" * (point["exit"] == EARLY))

    def endings(self, genotype: Choices) -> list[Choices]:
        """It, and the network that ends earlier at the same size, if there is one."""
        both = genotype, self.genotype(dict(genotype) | {"exit": EARLY})
        return list(filter(self._counted, dict.fromkeys(both)))

    def ladder(self, architecture: str, exit: str, most: float) -> list[Choices]:
        """Its sizes within that many multiply-accumulates, and the smallest in any case."""
        step, found = _patch_size(architecture), list[Choices]()
        for size in sorted({_multiple(each, step) for each in self.sizes}):
            genotype = self.genotype({"architecture": architecture, "size": size, "exit": exit})
            if self._counted(genotype):
                if found and self.macs(genotype) > min(most, self.max_macs):
                    break
                found.append(genotype)
        if not found and exit == LAST:
            usual = timm_models.recipe(architecture).input_size[-1]
            raise FedNASError(
                f"{architecture} fails at each of space.sizes ({self._fault:.120}). If its own "
                f"size, {usual}, is among them, take it out of space.architectures. If not, add it."
            )
        return found

    def spec_of(self, genotype: Choices) -> NetworkSpec:
        """Its size is that of the images' longer side."""
        step, sides = _patch_size(genotype["architecture"]), self.spec.image_size
        height, width = (_multiple(int(genotype["size"]) * x / max(sides), step) for x in sides)
        return replace(self.spec, image_size=(height, width))

    def facts(self, genotype: Choices) -> Facts:
        found = self._counted(genotype)
        assert found is not None
        return found

    def macs(self, genotype: Choices) -> int:
        return self.facts(genotype).cost.macs or 0

    def _counted(self, genotype: Choices) -> Facts | None:
        """None for a size that the network cannot take."""
        if genotype not in self._facts:
            try:
                with torch.random.fork_rng([]):
                    network = Backbone(spec := self.spec_of(genotype), genotype)
                cost = Cost(macs=count_macs(network, spec), parameters=count_parameters(network))
                self._facts[genotype] = Facts(cost, network.head.in_features)
            except (RuntimeError, AssertionError, ValueError, IndexError) as error:
                self._facts[genotype], self._fault = None, str(error)
        return self._facts[genotype]


def is_within(genotype: Choices, other: Choices) -> bool:
    """Whether whoever can afford the other can afford this one."""
    return (
        genotype["architecture"] == other["architecture"]
        and int(genotype["size"]) <= int(other["size"])
        and genotype["exit"] in (EARLY, other["exit"])
    )


@cache
def _patch_size(architecture: str) -> int:
    with torch.random.fork_rng([]):
        return patch_size(timm_models.outline(architecture))


def _multiple(size: float, step: int) -> int:
    return max(1, round(size / step)) * step
