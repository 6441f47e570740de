"""The network that holds every candidate on every edge. It knows nothing of α."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fednas.models.levels import level_for
from fednas.models.operations import Bypass, MakeNorm, make_operation
from fednas.models.skeleton import Cell, CellShape, Stem, Term, cell_shapes
from fednas.models.space import EDGES, OPERATIONS, edge_name, is_own, module_name
from fednas.models.spec import NetworkSpec, make_norm


class Mixing(NamedTuple):
    """How one kind of cell weighs its candidates."""

    candidates: Tensor  # edges × candidates
    edges: Tensor | None = None  # a further weight on each whole edge
    picks: Sequence[int] | None = None  # if given, the only candidate to compute on each edge

    def weights(self) -> Tensor:
        """A row for each edge's candidates in turn, and then a row for each whole edge."""
        if self.edges is None:
            return F.pad(self.candidates.flatten(), (0, len(EDGES)), value=1.0)[:, None]
        return torch.cat([(self.candidates * self.edges[:, None]).flatten(), self.edges])[:, None]


class SearchCell(Cell):
    def __init__(
        self, shape: CellShape, candidates: Sequence[str], groups: int, norm: MakeNorm
    ) -> None:
        super().__init__(shape, norm, groups)
        width, rest = divmod(shape.channels, groups)
        if rest:
            raise ValueError(f"{shape.channels} channels do not split into {groups} groups")
        self._choices: list[list[Term]] = []
        self._bypasses: list[list[Term]] = []
        for edge, (source, node) in enumerate(EDGES):
            stride, modules, terms = shape.stride(source), nn.ModuleDict(), []
            for row, name in enumerate(candidates, start=edge * len(candidates)):
                operation = make_operation(name, width, stride, norm)
                after = norm(width) if "pool" in name and not is_own(name) else None
                layers = operation if after is None else nn.Sequential(operation, after)
                modules[module_name(name)] = layers
                terms.append(Term(name, source, node, operation, row, after))
            self.edges[edge_name(source, node)] = modules
            self._choices.append(terms)
            bypass = Term("bypass", source, node, Bypass(stride), len(EDGES) * len(terms) + edge)
            self._bypasses.append([bypass] if groups > 1 else [])

    def terms(self, picks: Sequence[int] | None) -> list[Term]:
        terms = []
        for edge, choices in enumerate(self._choices):
            terms += (choices if picks is None else [choices[picks[edge]]]) + self._bypasses[edge]
        return terms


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
        self.own_operations = any(map(is_own, candidates))

    def forward(self, images: Tensor, mixing: Mapping[str, Mixing]) -> Tensor:
        older, newer = self.stem(images)
        level = level_for(newer, self.own_operations)
        older, newer = level.enter(older), level.enter(newer)
        weights = {kind: each.weights() for kind, each in mixing.items()}
        for cell in cast(Iterable[SearchCell], self.cells):
            kind = cell.shape.kind
            terms = cell.terms(mixing[kind].picks)
            older, newer = newer, level.cell(cell, older, newer, terms, weights[kind])
        (features,) = level.leave(newer)
        return self.head(features.mean((2, 3)))
