"""The networks of NAS-Bench-201 (Dong and Yang, 2020)."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fednas.models.pooling import AveragePool, layout_for
from fednas.models.space import IDENTITY, ZERO, edge_name
from fednas.models.spec import NetworkSpec, make_norm

KERNELS = {"nor_conv_1x1": 1, "nor_conv_3x3": 3}
POOL = "avg_pool_3x3"
OPERATIONS = (ZERO, IDENTITY, POOL, *KERNELS)
NODES = (1, 2, 3)  # node 0 is the cell's input, and the last is its output
EDGES = tuple((source, node) for node in NODES for source in range(node))
STAGES = 3
LARGE_STEM_STRIDE = 4


def _convolved(spec: NetworkSpec, inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(nn.ReLU(), convolution, make_norm(spec.norm, outputs))


class Cell(nn.Module):
    def __init__(self, spec: NetworkSpec, channels: int, genotype: Mapping[str, Any]) -> None:
        super().__init__()
        self.edges = nn.ModuleDict()
        self._into: dict[int, list[tuple[int, nn.Module]]] = {node: [] for node in NODES}
        for source, node in EDGES:
            if (name := genotype[edge_name(source, node)]) == ZERO:
                continue
            operation: nn.Module = nn.Identity()
            if name == POOL:
                operation = AveragePool(3, 1, padding=1, count_include_pad=False)
            elif name != IDENTITY:
                operation = _convolved(spec, channels, channels, KERNELS[name], 1)
            self.edges[f"{edge_name(source, node)}_{name}"] = operation
            self._into[node].append((source, operation))

    def forward(self, x: Tensor) -> Tensor:
        nodes = [x]
        for edges in self._into.values():
            terms = [operation(nodes[source]) for source, operation in edges]
            nodes.append(sum(terms[1:], terms[0]) if terms else x * 0)
        return nodes[-1]


class Halving(nn.Module):
    def __init__(self, spec: NetworkSpec, inputs: int) -> None:
        super().__init__()
        outputs = 2 * inputs
        self.branch = nn.Sequential(
            _convolved(spec, inputs, outputs, 3, 2), _convolved(spec, outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Sequential(
            AveragePool(2, ceil_mode=True, count_include_pad=False),
            nn.Conv2d(inputs, outputs, 1, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


def cells_per_stage(cells: int) -> int:
    return math.ceil(cells / STAGES)


def stem_kernel_and_stride(spec: NetworkSpec) -> tuple[int, int]:
    """The benchmark has only small images. Ours shrinks a large one first."""
    return (7, LARGE_STEM_STRIDE) if spec.large_images else (3, 1)


class NasBenchNetwork(nn.Module):
    """The benchmark's own size is 16 channels and 15 cells."""

    def __init__(
        self, spec: NetworkSpec, channels: int, cells: int, genotype: Mapping[str, Any]
    ) -> None:
        super().__init__()
        kernel, stride = stem_kernel_and_stride(spec)
        stem = nn.Conv2d(spec.in_channels, channels, kernel, stride, kernel // 2, bias=False)
        self.body = nn.Sequential(stem, make_norm(spec.norm, channels))
        for stage in range(STAGES):
            if stage:
                self.body.append(Halving(spec, channels))
                channels *= 2
            self.body.extend(Cell(spec, channels, genotype) for _ in range(cells_per_stage(cells)))
        self.body.extend([make_norm(spec.norm, channels), nn.ReLU()])
        self.head = nn.Linear(channels, spec.classes)

    def forward(self, images: Tensor) -> Tensor:
        features = self.body(images.contiguous(memory_format=layout_for(images)))
        return self.head(features.mean((2, 3)))
