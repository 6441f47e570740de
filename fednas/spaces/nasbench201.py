"""NAS-Bench-201's search space, for which every cell's accuracy is tabulated.

A cell has four nodes and six edges. A point is a dict of the operation on each edge, and a genotype
(`Choices`) is its hashable form.
"""

import math
from functools import cached_property

from fednas.models import nasbench201 as bench
from fednas.models.space import IDENTITY, ZERO, edge_name
from fednas.spaces.choices import Choices
from fednas.spaces.space import Point, Space


class NasBench201(Space):
    """The space of networks that repeat one NAS-Bench-201 cell."""

    network = bench.NasBenchNetwork

    @cached_property
    def decisions(self) -> dict[str, tuple[str, ...]]:
        """The five operations to choose from, for each edge by name."""
        return {edge_name(*edge): bench.OPERATIONS for edge in bench.EDGES}

    def genotype(self, point: Point) -> Choices:
        """Return the point's genotype, whose text is the cell's key in the benchmark's table."""
        nodes = (
            "".join(f"|{point[edge_name(source, node)]}~{source}" for source in range(node)) + "|"
            for node in bench.NODES
        )
        pairs = tuple((name, point[name]) for name in self.decisions)
        return Choices(self.name, pairs, "+".join(nodes))

    def allows(self, point: Point) -> bool:
        """Tell whether the cell has edges, and each lies on a path from its input to its output.

        Any other edge's cost would be wasted.
        """
        edges = [edge for edge in bench.EDGES if point[edge_name(*edge)] != ZERO]
        sources = {source for source, _ in edges}
        targets = {node for _, node in edges}
        return sources - {0} == targets - {bench.NODES[-1]} and bool(edges)

    def smallest(self) -> Point:
        """Return the cheapest connected cell, which has skip connections on all edges."""
        return dict.fromkeys(self.decisions, IDENTITY)

    def macs(self, genotype: Choices) -> int:
        """Compute the network's multiply-accumulates for one image, without building it."""
        kernel, stride = bench.stem_kernel_and_stride(self.spec)
        taps = sum(bench.KERNELS.get(str(name), 0) ** 2 for name in genotype.values())
        total = 0
        for stage in range(bench.STAGES):
            channels = self.channels * 2**stage
            weights = bench.cells_per_stage(self.cells) * taps * channels**2
            if stage == 0:  # the stem
                weights += kernel**2 * self.spec.in_channels * channels
            else:  # the reduction block's three convolutions, of 9/2, 9 and 1/2 × channels²
                weights += 14 * channels**2
            total_stride = stride * 2**stage
            total += weights * math.prod(
                math.ceil(side / total_stride) for side in self.spec.image_size
            )
        return total + channels * self.spec.classes
