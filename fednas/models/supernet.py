"""The network that holds every candidate on every edge. It knows nothing of α."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fednas.models.operations import MakeNorm, make_operation
from fednas.models.skeleton import CellShape, Stem, cell_shapes, make_inputs
from fednas.models.space import EDGES, NODES, OPERATIONS, edge_name
from fednas.models.spec import NetworkSpec, make_norm


class Mixing(NamedTuple):
    """How one kind of cell weighs its candidates."""

    candidates: Tensor  # edges × candidates
    edges: Tensor | None = None  # a further weight on each whole edge
    picks: Sequence[int] | None = None  # if given, the only candidate to compute on each edge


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
