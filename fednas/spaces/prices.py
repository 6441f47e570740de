"""What a derived network would cost, without building it: a fixed part, and a price per edge."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from fednas.models.derived import DerivedNetwork
from fednas.models.operations import make_operation
from fednas.models.size import count_macs, count_parameters
from fednas.models.skeleton import cell_shapes
from fednas.models.space import CELL_KINDS, EDGES, EDGES_PER_NODE, OPERATIONS, ZERO, is_own
from fednas.models.spec import NetworkSpec, make_norm
from fednas.spaces.genotype import Genotype, derive

Measure = Literal["parameters", "macs"]
LARGE_STEM_STRIDE = 8


@dataclass(frozen=True)
class Prices:
    fixed: int  # the stem, the cells' inputs and the head
    prices: np.ndarray  # cell kinds × edges × operations, summed over the cells of each kind
    operations: tuple[str, ...] = OPERATIONS

    @classmethod
    def of(
        cls, measure: Measure, spec: NetworkSpec, channels: int, cells: int, own: Sequence[str] = ()
    ) -> Self:
        """Of our operations, and of those in `own` that are the user's."""
        operations = (*OPERATIONS, *filter(is_own, own))
        prices = np.zeros((len(CELL_KINDS), len(EDGES), len(operations)), dtype=np.int64)
        shrunk = LARGE_STEM_STRIDE if spec.large_images else 1
        for shape in cell_shapes(spec, channels, cells):
            shrunk *= 2 if shape.reduces else 1
            height, width = (math.ceil(side / shrunk) for side in spec.image_size)
            maps = NetworkSpec(shape.channels, (height, width), spec.classes, spec.norm)
            for row, (source, _) in enumerate(EDGES):
                for column, name in enumerate(operations):
                    price = _price(measure, name, maps, shape.stride(source))
                    prices[CELL_KINDS.index(shape.kind), row, column] += price
        all_pools = derive(np.ones((len(CELL_KINDS), len(EDGES), 1)), ["max_pool_3x3"])
        with torch.random.fork_rng([]):
            bare = DerivedNetwork(spec, channels, cells, all_pools)
        fixed = count_macs(bare, spec) if measure == "macs" else count_parameters(bare)
        return cls(fixed, prices, operations)

    def __call__(self, genotype: Genotype) -> int:
        return self.fixed + sum(
            int(self.prices[index, EDGES.index((source, node)), self.operations.index(name)])
            for index, kind in enumerate(CELL_KINDS)
            for name, source, node in genotype.edges(kind)
        )

    def prices_of(self, candidates: Sequence[str]) -> np.ndarray:
        return self.prices[..., [self.operations.index(name) for name in candidates]]

    def expected(self, alpha: Tensor, candidates: Sequence[str]) -> Tensor:
        """The mean cost if each node kept two edges at random, with operations drawn by α.

        A genotype never holds the zero candidate, so leaning towards that one saves nothing.
        """
        real = [index for index, name in enumerate(candidates) if name != ZERO]
        kept = np.array([EDGES_PER_NODE / node for _, node in EDGES])
        prices = self.prices_of(candidates)[..., real] * kept[:, None]
        chances = alpha[..., real].softmax(-1)
        return self.fixed + (chances * alpha.new_tensor(prices)).sum()


@lru_cache(maxsize=4096)
def _price(measure: Measure, name: str, maps: NetworkSpec, stride: int) -> int:
    """Of one operation, whose output is like `maps`."""
    if name == ZERO:
        return 0
    with torch.random.fork_rng([]):
        built = make_operation(name, maps.in_channels, stride, partial(make_norm, maps.norm))
    inputs = replace(maps, image_size=(stride * maps.image_size[0], stride * maps.image_size[1]))
    return count_macs(built, inputs) if measure == "macs" else count_parameters(built)
