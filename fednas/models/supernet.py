"""The supernet, which holds every candidate operation on every edge of its DARTS cells.

A cell is a small graph that reads the two cells before it, `older` and `newer`. Each of its nodes
is a weighted sum of terms, one for each candidate on each incoming edge. The mixing weights come
from outside, so this knows nothing of α. A level is the backend that computes the cells.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fednas.models.levels import level_for
from fednas.models.operations import Bypass, MakeNorm, make_operation
from fednas.models.skeleton import Cell, CellShape, EdgeTerm, Stem, cell_shapes
from fednas.models.space import EDGES, OPERATIONS, edge_name, is_user_operation, module_name
from fednas.models.spec import NetworkSpec, make_norm


class Mixing(NamedTuple):
    """The weights with which one kind of cell, normal or reduce, mixes its candidates."""

    candidates: Tensor  # edges × candidates
    edges: Tensor | None = None  # a further weight on each whole edge
    picks: Sequence[int] | None = None  # if given, the only candidate to compute on each edge

    def weights(self) -> Tensor:
        """Return all mixing weights as one column, in which a term finds its weight by `row`.

        It has each edge's candidates in turn, and then a row for each whole edge.
        """
        if self.edges is None:
            return F.pad(self.candidates.flatten(), (0, len(EDGES)), value=1.0)[:, None]
        return torch.cat([(self.candidates * self.edges[:, None]).flatten(), self.edges])[:, None]


class SearchCell(Cell):
    """A cell with all candidate operations on each of its edges."""

    def __init__(
        self, shape: CellShape, candidates: Sequence[str], groups: int, norm: MakeNorm
    ) -> None:
        """Build every candidate on every edge.

        Args:
            shape: The cell's kind and its channel counts.
            candidates: The operations' names.
            groups: The candidates see only 1 / `groups` of the channels. The rest bypass them.
            norm: Makes a norm layer for a number of channels.
        """
        super().__init__(shape, norm, groups)
        width, remainder = divmod(shape.channels, groups)
        if remainder:
            raise ValueError(f"{shape.channels} channels do not split into {groups} groups")
        self._choices: list[list[EdgeTerm]] = []  # for each edge, a term for each candidate
        self._bypasses: list[EdgeTerm] = []  # for each edge, if only some channels are searched
        for edge, (source, node) in enumerate(EDGES):
            stride = shape.stride(source)
            modules = nn.ModuleDict()
            terms = []
            for row, name in enumerate(candidates, start=edge * len(candidates)):
                operation = make_operation(name, width, stride, norm)
                pool_norm = norm(width) if "pool" in name and not is_user_operation(name) else None
                layers = operation if pool_norm is None else nn.Sequential(operation, pool_norm)
                modules[module_name(name)] = layers
                terms.append(EdgeTerm(name, source, node, operation, row, pool_norm))
            self.edges[edge_name(source, node)] = modules
            self._choices.append(terms)
            if groups > 1:
                edge_row = len(EDGES) * len(candidates) + edge
                self._bypasses.append(EdgeTerm("bypass", source, node, Bypass(stride), edge_row))

    def terms(self, picks: Sequence[int] | None) -> list[EdgeTerm]:
        """List the terms to compute, edge by edge, with each edge's bypass if it has one.

        Args:
            picks: The index of the one candidate to compute on each edge, or None for all.
        """
        terms = []
        for edge, choices in enumerate(self._choices):
            terms += choices if picks is None else [choices[picks[edge]]]
            if self._bypasses:
                terms.append(self._bypasses[edge])
        return terms


class Supernet(nn.Module):
    """An image classifier made of cells that mix all their candidate operations."""

    def __init__(
        self,
        spec: NetworkSpec,
        channels: int,
        cells: int,
        candidates: Sequence[str] = OPERATIONS,
        channel_groups: int = 1,
    ) -> None:
        """Build the stem, the cells and the head.

        Args:
            spec: The images' shape, the number of classes and the kind of norm.
            channels: The width of the first cells. It doubles at each reduce cell.
            cells: The number of cells.
            candidates: The names of the operations on each edge.
            channel_groups: The candidates see only 1 / `channel_groups` of the channels.
        """
        super().__init__()
        # A learned scale after a candidate would compete with its mixing weight.
        norm = partial(make_norm, spec.norm, affine=False)
        shapes = cell_shapes(spec, channels, cells)
        self.stem = Stem(spec, channels)
        self.cells = nn.ModuleList(
            SearchCell(shape, candidates, channel_groups, norm) for shape in shapes
        )
        self.head = nn.Linear(shapes[-1].out_channels, spec.classes)
        self.own_operations = any(map(is_user_operation, candidates))

    def forward(self, images: Tensor, mixing: Mapping[str, Mixing]) -> Tensor:
        """Return the logits for a batch of images.

        Args:
            images: A batch of N × channels × height × width.
            mixing: For "normal" and "reduce" cells, the weights of each edge's candidate
                operations. Its `picks`, if set, are the one candidate to compute on each edge.
        """
        older, newer = self.stem(images)
        level = level_for(newer, self.own_operations)
        older, newer = level.enter(older), level.enter(newer)
        weights = {kind: mixing[kind].weights() for kind in mixing}
        for cell in cast(Iterable[SearchCell], self.cells):
            kind = cell.shape.kind
            terms = cell.terms(mixing[kind].picks)
            older, newer = newer, level.cell(cell, older, newer, terms, weights[kind])
        (features,) = level.leave(newer)
        return self.head(features.mean((2, 3)))
