"""The supernet and the derived network as DARTS describes them: a module per edge and candidate.

This is the oracle for the fast networks and the baseline for the benchmark. It takes only names
and plain records from fednas, and its tensors have the same names as the fast networks'.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fednas.models.space import EDGES, INPUTS, NODES, OPERATIONS, edge_name
from fednas.models.spec import NetworkSpec
from fednas.models.supernet import Mixing
from fednas.spaces.genotype import Genotype

MakeNorm = Callable[[int], nn.Module]
STEM_MULTIPLIER = 3


def make_norm(norm: str, channels: int, affine: bool = True) -> nn.Module:
    if norm == "group":
        return nn.GroupNorm(1, channels, affine=affine)
    return nn.BatchNorm2d(channels, affine=affine)


class Zero(nn.Module):
    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return x[:, :, :: self.stride, :: self.stride] * 0


class Pointwise(nn.Module):
    """ReLU, 1×1 convolution, norm."""

    def __init__(self, in_channels: int, channels: int, norm: MakeNorm) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, channels, 1, bias=False)
        self.norm = norm(channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x.relu()))


class FactorizedReduce(nn.Module):
    """Halves the size with two 1×1 convolutions, on the even and on the odd pixels."""

    def __init__(self, in_channels: int, channels: int, norm: MakeNorm) -> None:
        super().__init__()
        self.even = nn.Conv2d(in_channels, channels // 2, 1, stride=2, bias=False)
        self.odd = nn.Conv2d(in_channels, channels - channels // 2, 1, stride=2, bias=False)
        self.norm = norm(channels)

    def forward(self, x: Tensor) -> Tensor:
        x = x.relu()
        # Padding keeps both halves the same size when a side is odd.
        shifted = F.pad(x, (0, 1, 0, 1))[:, :, 1:, 1:]
        return self.norm(torch.cat([self.even(x), self.odd(shifted)], dim=1))


class Separable(nn.Module):
    """ReLU, depthwise convolution, pointwise convolution, norm."""

    def __init__(
        self, channels: int, kernel: int, stride: int, dilation: int, norm: MakeNorm
    ) -> None:
        super().__init__()
        padding = dilation * (kernel // 2)
        self.depthwise = nn.Conv2d(
            channels, channels, kernel, stride, padding, dilation, groups=channels, bias=False
        )
        self.pointwise = nn.Conv2d(channels, channels, 1, bias=False)
        self.norm = norm(channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.pointwise(self.depthwise(x.relu())))


def make_operation(name: str, channels: int, stride: int, norm: MakeNorm) -> nn.Module:
    match name:
        case "none":
            return Zero(stride)
        case "max_pool_3x3":
            return nn.MaxPool2d(3, stride, padding=1)
        case "avg_pool_3x3":
            return nn.AvgPool2d(3, stride, padding=1, count_include_pad=False)
        case "skip_connect":
            return nn.Identity() if stride == 1 else FactorizedReduce(channels, channels, norm)
        case "sep_conv_3x3" | "sep_conv_5x5":
            kernel = int(name[-1])
            first = Separable(channels, kernel, stride, 1, norm)
            return nn.Sequential(first, Separable(channels, kernel, 1, 1, norm))
        case "dil_conv_3x3" | "dil_conv_5x5":
            return Separable(channels, int(name[-1]), stride, 2, norm)
    raise ValueError(f"unknown operation {name!r}")


@dataclass(frozen=True)
class CellShape:
    older_channels: int
    newer_channels: int
    channels: int
    reduces: bool
    follows_reduction: bool

    @property
    def kind(self) -> str:
        return "reduce" if self.reduces else "normal"

    @property
    def out_channels(self) -> int:
        return len(NODES) * self.channels

    def stride(self, source: int) -> int:
        return 2 if self.reduces and source < INPUTS else 1


def cell_shapes(spec: NetworkSpec, channels: int, cells: int) -> list[CellShape]:
    older = newer = channels if spec.large_images else STEM_MULTIPLIER * channels
    # The large stem's two outputs differ in size, as those after a reduction cell do.
    reduced = spec.large_images
    shapes = []
    for index in range(cells):
        reduces = index in (cells // 3, 2 * cells // 3)
        channels *= 2 if reduces else 1
        shapes.append(CellShape(older, newer, channels, reduces, reduced))
        older, newer, reduced = newer, shapes[-1].out_channels, reduces
    return shapes


def make_inputs(shape: CellShape, norm: MakeNorm) -> tuple[nn.Module, nn.Module]:
    """The layers that bring the two earlier cells' outputs to this cell's width and size."""
    older = FactorizedReduce if shape.follows_reduction else Pointwise
    return (
        older(shape.older_channels, shape.channels, norm),
        Pointwise(shape.newer_channels, shape.channels, norm),
    )


class Stem(nn.Module):
    """Turns images into the first cell's two inputs."""

    def __init__(self, spec: NetworkSpec, channels: int) -> None:
        super().__init__()

        def conv(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
            convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
            return [convolution, make_norm(spec.norm, outputs)]

        if spec.large_images:
            half = channels // 2
            self.older = nn.Sequential(
                *conv(spec.in_channels, half, 2), nn.ReLU(), *conv(half, channels, 2)
            )
            self.newer = nn.Sequential(nn.ReLU(), *conv(channels, channels, 2))
        else:
            self.older = nn.Sequential(*conv(spec.in_channels, STEM_MULTIPLIER * channels, 1))
            self.newer = nn.Sequential()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        older = self.older(images)
        return older, self.newer(older)


class MixedEdge(nn.ModuleDict):
    """The weighted sum of the candidates, on one in `groups` of the channels."""

    def __init__(
        self, candidates: Sequence[str], channels: int, stride: int, groups: int, norm: MakeNorm
    ) -> None:
        super().__init__()
        self.stride, self.groups, self.width = stride, groups, channels // groups
        for name in candidates:
            operation = make_operation(name, self.width, stride, norm)
            self[name] = nn.Sequential(operation, norm(self.width)) if "pool" in name else operation

    def forward(self, x: Tensor, weights: Tensor, pick: int | None) -> Tensor:
        mixed = torch.stack(
            [
                weights[index] * operation(x[:, : self.width])
                for index, operation in enumerate(self.values())
                if pick in (None, index)
            ]
        ).sum(0)
        if self.groups == 1:
            return mixed
        bypass = x[:, self.width :]
        if self.stride == 2:
            bypass = F.max_pool2d(bypass, 2, ceil_mode=True)
        joined = torch.cat([mixed, bypass], dim=1)
        return joined.unflatten(1, (self.groups, self.width)).transpose(1, 2).flatten(1, 2)


class SearchCell(nn.Module):
    def __init__(
        self, shape: CellShape, candidates: Sequence[str], groups: int, norm: MakeNorm
    ) -> None:
        super().__init__()
        self.kind = shape.kind
        self.older, self.newer = make_inputs(shape, norm)
        self.edges = nn.ModuleDict()
        for source, node in EDGES:
            edge = MixedEdge(candidates, shape.channels, shape.stride(source), groups, norm)
            self.edges[edge_name(source, node)] = edge

    def forward(self, older: Tensor, newer: Tensor, mixing: Mixing) -> Tensor:
        nodes = {0: self.older(older), 1: self.newer(newer)}
        for row, (source, node) in enumerate(EDGES):
            pick = None if mixing.picks is None else mixing.picks[row]
            term = self.edges[edge_name(source, node)](nodes[source], mixing.candidates[row], pick)
            if mixing.edges is not None:
                term = term * mixing.edges[row]
            nodes[node] = nodes.get(node, 0) + term
        return torch.cat([nodes[node] for node in NODES], dim=1)


class Supernet(nn.Module):
    def __init__(
        self,
        spec: NetworkSpec,
        channels: int,
        cells: int,
        candidates: Sequence[str] = OPERATIONS,
        channel_groups: int = 1,
    ) -> None:
        super().__init__()
        # A learned scale after a candidate would compete with its mixing weight.
        norm = partial(make_norm, spec.norm, affine=False)
        shapes = cell_shapes(spec, channels, cells)
        self.stem = Stem(spec, channels)
        self.cells = nn.ModuleList(
            SearchCell(shape, candidates, channel_groups, norm) for shape in shapes
        )
        self.head = nn.Linear(shapes[-1].out_channels, spec.classes)

    def forward(self, images: Tensor, mixing: Mapping[str, Mixing]) -> Tensor:
        older, newer = self.stem(images)
        for cell in self.cells:
            older, newer = newer, cell(older, newer, mixing[str(cell.kind)])
        return self.head(newer.mean((2, 3)))


class DerivedCell(nn.Module):
    def __init__(self, shape: CellShape, genotype: Genotype, norm: MakeNorm) -> None:
        super().__init__()
        self.older, self.newer = make_inputs(shape, norm)
        self.wiring = list(genotype.edges(shape.kind))
        self.edges = nn.ModuleDict()
        for name, source, node in self.wiring:
            operation = make_operation(name, shape.channels, shape.stride(source), norm)
            self.edges[edge_name(source, node)] = nn.ModuleDict({name: operation})

    def forward(self, older: Tensor, newer: Tensor, drop: float) -> Tensor:
        nodes = {0: self.older(older), 1: self.newer(newer)}
        if drop > 0:
            kept = torch.empty(len(self.wiring), len(newer), device=newer.device)
            kept = kept.bernoulli_(1 - drop).to(newer)
        for index, (name, source, node) in enumerate(self.wiring):
            operation = self.edges[edge_name(source, node)].get_submodule(name)
            term = operation(nodes[source])
            if drop > 0 and not isinstance(operation, nn.Identity):
                term = term * kept[index].view(-1, 1, 1, 1) / (1 - drop)
            nodes[node] = nodes[node] + term if node in nodes else term
        return torch.cat([nodes[node] for node in NODES], dim=1)


def auxiliary_head(in_channels: int, classes: int, norm: MakeNorm) -> nn.Module:
    return nn.Sequential(
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        *(nn.Conv2d(in_channels, 128, 1, bias=False), norm(128), nn.ReLU()),
        *(nn.Conv2d(128, 768, 2, bias=False), norm(768), nn.ReLU()),
        nn.Flatten(),
        nn.Linear(768, classes),
    )


class DerivedNetwork(nn.Module):
    def __init__(
        self,
        spec: NetworkSpec,
        channels: int,
        cells: int,
        genotype: Genotype,
        drop_path: float = 0.0,
        auxiliary: bool = False,
    ) -> None:
        super().__init__()
        norm = partial(make_norm, spec.norm)
        shapes = cell_shapes(spec, channels, cells)
        self.stem = Stem(spec, channels)
        self.cells = nn.ModuleList(DerivedCell(shape, genotype, norm) for shape in shapes)
        self.head = nn.Linear(shapes[-1].out_channels, spec.classes)
        self.auxiliary_cell = 2 * cells // 3
        width = shapes[self.auxiliary_cell].out_channels
        self.auxiliary = auxiliary_head(width, spec.classes, norm) if auxiliary else None
        self.drop_path = drop_path

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        older, newer = self.stem(images)
        auxiliary_logits = None
        for index, cell in enumerate(self.cells):
            older, newer = newer, cell(older, newer, self.drop_path if self.training else 0.0)
            if self.training and self.auxiliary is not None and index == self.auxiliary_cell:
                auxiliary_logits = self.auxiliary(newer)
        logits = self.head(newer.mean((2, 3)))
        return logits if auxiliary_logits is None else (logits, auxiliary_logits)
