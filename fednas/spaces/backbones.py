"""The search space of timm's pretrained networks: an architecture, an input size and an exit.

A network with the early exit is cut off before its last stage. A point is a dict of those three
choices, and a genotype (`Choices`) is its hashable form. MACs are multiply-accumulates per image.
"""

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
    """What can be counted of a network without running it on data."""

    cost: Cost  # its multiply-accumulates and parameters
    features: int  # the width of its head's input


@dataclass
class Backbones(Space):
    """The space of the listed timm architectures, at each of `sizes` and with either exit."""

    network = Backbone

    architectures: Sequence[str] = ()
    sizes: Sequence[int] = ()  # in pixels, of the input's longer side
    max_macs: int = 0  # above this, only an architecture's smallest size is offered
    _last_error: str = ""  # of the last network that could not be built
    _facts: dict[Choices, Facts | None] = field(default_factory=dict, repr=False)

    @property
    def decisions(self) -> dict[str, Sequence[Choice]]:
        """The choices for `architecture`, `size` and `exit`."""
        return {"architecture": self.architectures, "size": sorted(self.sizes), "exit": EXITS}

    def genotype(self, point: Point) -> Choices:
        """Return the genotype of a point, with a text such as "resnet18.a1_in1k at 96 px"."""
        # A change of these words needs a step in `searches.setup.stored_text`.
        text = f"{point['architecture']} at {point['size']} px"
        if point["exit"] == EARLY:
            text += ", early exit"
        pairs = tuple((name, point[name]) for name in self.decisions)
        return Choices(self.name, pairs, text)

    def with_early_exit(self, genotype: Choices) -> list[Choices]:
        """List the genotype, and then its variant with the early exit, if that can be built."""
        both = genotype, self.genotype(dict(genotype) | {"exit": EARLY})
        return list(filter(self._facts_if_buildable, dict.fromkeys(both)))

    def networks_by_size(self, architecture: str, exit: str, budget_macs: float) -> list[Choices]:
        """List an architecture's networks at each input size that it can take, smallest first.

        Args:
            exit: `EARLY` or `LAST`.
            budget_macs: Sizes that cost more are left out, except for the smallest.
        """
        patch = _patch_size(architecture)
        genotypes: list[Choices] = []
        for size in sorted({_round_to_multiple(side, patch) for side in self.sizes}):
            genotype = self.genotype({"architecture": architecture, "size": size, "exit": exit})
            if self._facts_if_buildable(genotype):
                if genotypes and self.macs(genotype) > min(budget_macs, self.max_macs):
                    break
                genotypes.append(genotype)
        if not genotypes and exit == LAST:
            usual = timm_models.recipe(architecture).input_size[-1]
            raise FedNASError(
                f"{architecture} fails at each of space.sizes ({self._last_error:.120}). If its "
                f"own size, {usual}, is among them, take it out of space.architectures. If not, "
                "add it."
            )
        return genotypes

    def spec_of(self, genotype: Choices) -> NetworkSpec:
        """Return the spec with the input size of that network.

        The longer side is the genotype's `size`. Both sides are rounded to whole patches.
        """
        patch = _patch_size(genotype["architecture"])
        size = int(genotype["size"])
        sides = self.spec.image_size
        height, width = (_round_to_multiple(size * side / max(sides), patch) for side in sides)
        return replace(self.spec, image_size=(height, width))

    def facts(self, genotype: Choices) -> Facts:
        """Return the cost and the feature width of a network that is known to be buildable."""
        facts = self._facts_if_buildable(genotype)
        assert facts is not None
        return facts

    def macs(self, genotype: Choices) -> int:
        """Return the network's multiply-accumulates for one image."""
        return self.facts(genotype).cost.macs or 0

    def _facts_if_buildable(self, genotype: Choices) -> Facts | None:
        """Build and count the network, once. Return None if it cannot take its size or exit."""
        if genotype not in self._facts:
            try:
                with torch.random.fork_rng([]):
                    spec = self.spec_of(genotype)
                    network = Backbone(spec, genotype)
                cost = Cost(macs=count_macs(network, spec), parameters=count_parameters(network))
                self._facts[genotype] = Facts(cost, network.head.in_features)
            except (RuntimeError, AssertionError, ValueError, IndexError) as error:
                self._facts[genotype] = None
                self._last_error = str(error)
        return self._facts[genotype]


def is_within(genotype: Choices, other: Choices) -> bool:
    """Tell whether `genotype` is the same architecture as `other`, and no larger and no deeper.

    Whoever can afford `other` can then afford it too.
    """
    return (
        genotype["architecture"] == other["architecture"]
        and int(genotype["size"]) <= int(other["size"])
        and genotype["exit"] in (EARLY, other["exit"])
    )


@cache
def _patch_size(architecture: str) -> int:
    """Return the side in pixels of a timm architecture's patches, or 1 if it has none."""
    with torch.random.fork_rng([]):
        return patch_size(timm_models.outline(architecture))


def _round_to_multiple(size: float, step: int) -> int:
    """Round `size` to the nearest positive multiple of `step`."""
    return max(1, round(size / step)) * step
