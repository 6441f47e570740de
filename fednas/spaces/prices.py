"""The cost of a network of DARTS cells without building it: a fixed part plus a price per edge.

A genotype names the edges that each cell kind keeps, two per node, and their operations. α holds a
search's logits for each cell kind, edge and candidate operation.
"""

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
from fednas.models.space import (
    CELL_KINDS,
    EDGES,
    EDGES_PER_NODE,
    OPERATIONS,
    ZERO,
    is_user_operation,
)
from fednas.models.spec import NetworkSpec, make_norm
from fednas.spaces.genotype import Genotype, derive

Measure = Literal["parameters", "macs"]
LARGE_STEM_STRIDE = 8  # by which the stem shrinks large images


@dataclass(frozen=True)
class Prices:
    """A table of costs, in parameters or multiply-accumulates. Call it to price a genotype."""

    fixed: int  # the stem, the cells' inputs and the head
    prices: np.ndarray  # cell kinds × edges × operations, summed over the cells of each kind
    operations: tuple[str, ...] = OPERATIONS

    @classmethod
    def of(
        cls,
        measure: Measure,
        spec: NetworkSpec,
        channels: int,
        cells: int,
        candidates: Sequence[str] = (),
    ) -> Self:
        """Count the price of every operation on every edge, for networks of one size.

        Args:
            measure: What to count.
            spec: The images' shape, the number of classes and the kind of norm.
            channels: The width of the first cells.
            cells: The number of cells.
            candidates: Operations' names. A user's among them are priced besides the built-in ones.
        """
        operations = (*OPERATIONS, *filter(is_user_operation, candidates))
        prices = np.zeros((len(CELL_KINDS), len(EDGES), len(operations)), dtype=np.int64)
        total_stride = LARGE_STEM_STRIDE if spec.large_images else 1
        for shape in cell_shapes(spec, channels, cells):
            if shape.reduces:
                total_stride *= 2
            height, width = (math.ceil(side / total_stride) for side in spec.image_size)
            maps = NetworkSpec(shape.channels, (height, width), spec.classes, spec.norm)
            for row, (source, _) in enumerate(EDGES):
                for column, name in enumerate(operations):
                    price = _price(measure, name, maps, shape.stride(source))
                    prices[CELL_KINDS.index(shape.kind), row, column] += price
        # Pools cost nothing, so a network of them has only the fixed part.
        all_pools = derive(np.ones((len(CELL_KINDS), len(EDGES), 1)), ["max_pool_3x3"])
        with torch.random.fork_rng([]):
            bare = DerivedNetwork(spec, channels, cells, all_pools)
        fixed = count_macs(bare, spec) if measure == "macs" else count_parameters(bare)
        return cls(fixed, prices, operations)

    def __call__(self, genotype: Genotype) -> int:
        """Return the total cost of the genotype's network."""
        return self.fixed + sum(
            int(self.prices[index, EDGES.index((source, node)), self.operations.index(name)])
            for index, kind in enumerate(CELL_KINDS)
            for name, source, node in genotype.edges(kind)
        )

    def prices_of(self, candidates: Sequence[str]) -> np.ndarray:
        """Return the prices of the named operations: cell kinds × edges × candidates."""
        return self.prices[..., [self.operations.index(name) for name in candidates]]

    def expected(self, alpha: Tensor, candidates: Sequence[str]) -> Tensor:
        """Return the mean cost if each node kept two random edges, with operations drawn by α.

        It is differentiable in α. A genotype never holds `none`, so favouring that saves nothing.

        Args:
            alpha: Cell kinds × edges × candidates.
            candidates: The operations' names, along its last axis.
        """
        nonzero = [index for index, name in enumerate(candidates) if name != ZERO]
        keep_probability = np.array([EDGES_PER_NODE / node for _, node in EDGES])
        prices = self.prices_of(candidates)[..., nonzero] * keep_probability[:, None]
        probabilities = alpha[..., nonzero].softmax(-1)
        return self.fixed + (probabilities * alpha.new_tensor(prices)).sum()


@lru_cache(maxsize=4096)
def _price(measure: Measure, name: str, output: NetworkSpec, stride: int) -> int:
    """Build the operation `name` with that stride, and count its cost in `measure`.

    Args:
        output: The channels and size of the maps that it outputs, and the kind of norm.
    """
    if name == ZERO:
        return 0
    with torch.random.fork_rng([]):
        operation = make_operation(
            name, output.in_channels, stride, partial(make_norm, output.norm)
        )
    height, width = output.image_size
    inputs = replace(output, image_size=(stride * height, stride * width))
    return count_macs(operation, inputs) if measure == "macs" else count_parameters(operation)
