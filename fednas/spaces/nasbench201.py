"""NAS-Bench-201's cells: an operation on each of six edges. Each cell's accuracy is tabulated."""

import math
from functools import cached_property

from fednas.models import nasbench201 as bench
from fednas.models.space import IDENTITY, ZERO, edge_name
from fednas.spaces.choices import Choices
from fednas.spaces.space import Point, Space


class NasBench201(Space):
    network = bench.NasBenchNetwork

    @cached_property
    def decisions(self) -> dict[str, tuple[str, ...]]:
        return {edge_name(*edge): bench.OPERATIONS for edge in bench.EDGES}

    def genotype(self, point: Point) -> Choices:
        """Its text is the benchmark's own, by which its table is looked up."""
        nodes = (
            "".join(f"|{point[edge_name(source, node)]}~{source}" for source in range(node)) + "|"
            for node in bench.NODES
        )
        pairs = tuple((name, point[name]) for name in self.decisions)
        return Choices(self.name, pairs, "+".join(nodes))

    def allows(self, point: Point) -> bool:
        """Every edge lies on a path from the input to the output, or its cost would be wasted."""
        edges = [edge for edge in bench.EDGES if point[edge_name(*edge)] != ZERO]
        sources, targets = {source for source, _ in edges}, {node for _, node in edges}
        return sources - {0} == targets - {bench.NODES[-1]} and bool(edges)

    def smallest(self) -> Point:
        return dict.fromkeys(self.decisions, IDENTITY)

    def macs(self, genotype: Choices) -> int:
        kernel, stride = bench.stem_kernel_and_stride(self.spec)
        taps = sum(bench.KERNELS.get(str(name), 0) ** 2 for name in genotype.values())
        total = 0
        for stage in range(bench.STAGES):
            channels = self.channels * 2**stage
            weights = bench.cells_per_stage(self.cells) * taps * channels**2
            # What leads into the stage: the stem, or a halving block's three convolutions.
            weights += 14 * channels**2 if stage else kernel**2 * self.spec.in_channels * channels
            shrunk = stride * 2**stage
            total += weights * math.prod(math.ceil(side / shrunk) for side in self.spec.image_size)
        return total + channels * self.spec.classes
