"""The networks of NAS-Bench-201 (Dong and Yang, 2020).

Each has three stages of equal cells. A cell is a graph of four nodes, and a genotype names the
operation on each of its six edges, such as `{"0_1": "skip_connect", …}`. A `NetworkSpec` gives the
images' shape, the number of classes and the kind of norm.
"""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fednas.models.pooling import AveragePool, layout_for
from fednas.models.space import IDENTITY, ZERO, edge_name
from fednas.models.spec import NetworkSpec, make_norm

KERNELS = {"nor_conv_1x1": 1, "nor_conv_3x3": 3}  # the side of each convolution's window
POOL = "avg_pool_3x3"
OPERATIONS = (ZERO, IDENTITY, POOL, *KERNELS)
NODES = (1, 2, 3)  # node 0 is the cell's input, and the last is its output
EDGES = tuple((source, node) for node in NODES for source in range(node))
STAGES = 3
LARGE_STEM_STRIDE = 4


def _relu_conv_norm(
    spec: NetworkSpec, inputs: int, outputs: int, kernel: int, stride: int
) -> nn.Module:
    """Build a ReLU, a convolution from `inputs` to `outputs` channels, and a norm."""
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(nn.ReLU(), convolution, make_norm(spec.norm, outputs))


class BenchCell(nn.Module):
    """A NAS-Bench-201 cell, which keeps its input's size and channels."""

    def __init__(self, spec: NetworkSpec, channels: int, genotype: Mapping[str, Any]) -> None:
        """Build the operation that the genotype names for each edge, with that many channels."""
        super().__init__()
        self.edges = nn.ModuleDict()
        # For each node, its incoming edges as (source node, operation).
        self._into: dict[int, list[tuple[int, nn.Module]]] = {node: [] for node in NODES}
        for source, node in EDGES:
            name = genotype[edge_name(source, node)]
            if name == ZERO:
                continue
            operation: nn.Module = nn.Identity()
            if name == POOL:
                operation = AveragePool(3, 1, padding=1, count_include_pad=False)
            elif name != IDENTITY:
                operation = _relu_conv_norm(spec, channels, channels, KERNELS[name], 1)
            self.edges[f"{edge_name(source, node)}_{name}"] = operation
            self._into[node].append((source, operation))

    def forward(self, x: Tensor) -> Tensor:
        """Compute each node as the sum of its incoming edges, and return the last node."""
        nodes = [x]
        for edges in self._into.values():
            terms = [operation(nodes[source]) for source, operation in edges]
            nodes.append(sum(terms[1:], terms[0]) if terms else x * 0)
        return nodes[-1]


class ReductionBlock(nn.Module):
    """The residual block between two stages, which halves the size and doubles the channels."""

    def __init__(self, spec: NetworkSpec, inputs: int) -> None:
        """Build the branch and the shortcut, for maps with `inputs` channels."""
        super().__init__()
        outputs = 2 * inputs
        self.branch = nn.Sequential(
            _relu_conv_norm(spec, inputs, outputs, 3, 2),
            _relu_conv_norm(spec, outputs, outputs, 3, 1),
        )
        self.shortcut = nn.Sequential(
            AveragePool(2, ceil_mode=True, count_include_pad=False),
            nn.Conv2d(inputs, outputs, 1, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        """Add the branch's output to the pooled and projected input."""
        return self.branch(x) + self.shortcut(x)


def cells_per_stage(cells: int) -> int:
    """Divide a network's total number of cells among the stages, rounding up."""
    return math.ceil(cells / STAGES)


def stem_kernel_and_stride(spec: NetworkSpec) -> tuple[int, int]:
    """Return the window side and the stride of the network's first convolution.

    The benchmark has only small images. Large ones are shrunk here first.
    """
    return (7, LARGE_STEM_STRIDE) if spec.large_images else (3, 1)


class NasBenchNetwork(nn.Module):
    """An image classifier made of one NAS-Bench-201 cell, repeated."""

    def __init__(
        self, spec: NetworkSpec, channels: int, cells: int, genotype: Mapping[str, Any]
    ) -> None:
        """Build the stem, the three stages and the head.

        Args:
            channels: The first stage's width. Each later stage doubles it. The benchmark has 16.
            cells: The number of cells in all stages together. The benchmark has 15.
        """
        super().__init__()
        kernel, stride = stem_kernel_and_stride(spec)
        stem = nn.Conv2d(spec.in_channels, channels, kernel, stride, kernel // 2, bias=False)
        self.body = nn.Sequential(stem, make_norm(spec.norm, channels))
        for stage in range(STAGES):
            if stage:
                self.body.append(ReductionBlock(spec, channels))
                channels *= 2
            self.body.extend(
                BenchCell(spec, channels, genotype) for _ in range(cells_per_stage(cells))
            )
        self.body.extend([make_norm(spec.norm, channels), nn.ReLU()])
        self.head = nn.Linear(channels, spec.classes)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits for a batch of images."""
        features = self.body(images.contiguous(memory_format=layout_for(images)))
        return self.head(features.mean((2, 3)))
