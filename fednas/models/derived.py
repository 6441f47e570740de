"""The derived network, which has the one architecture that a DARTS genotype describes.

It is a stack of cells of two kinds, normal and reduce. A cell is a small graph that reads the two
cells before it, `older` and `newer`. The genotype names its edges and their operations. Each node
is a sum of terms, one for each incoming edge. A level is the backend that computes the cells.
"""

from collections.abc import Iterable
from functools import partial
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from fednas.models.levels import level_for
from fednas.models.operations import MakeNorm, make_operation
from fednas.models.pooling import AdaptiveAveragePool
from fednas.models.skeleton import Cell, CellShape, EdgeTerm, Stem, cell_shapes
from fednas.models.space import CELL_KINDS, edge_name, is_user_operation, module_name
from fednas.models.spec import NetworkSpec, make_norm
from fednas.seeding import seeded_torch, stream


class CellGenotype(Protocol):
    """What a derived network needs of a genotype: the edges of each kind of cell."""

    def edges(self, kind: str) -> Iterable[tuple[str, int, int]]:
        """Give (operation, source node, target node) for each edge of the `kind` of cell."""


class DerivedCell(Cell):
    """A cell that has only the genotype's edges, each with one operation."""

    def __init__(self, shape: CellShape, genotype: CellGenotype, norm: MakeNorm) -> None:
        """Build the genotype's operations.

        Args:
            shape: The cell's kind and its channel counts.
            genotype: Names the edges and their operations.
            norm: Makes a norm layer for a number of channels.
        """
        super().__init__(shape, norm)
        self._terms = []
        for name, source, node in genotype.edges(shape.kind):
            operation = make_operation(name, shape.channels, shape.stride(source), norm)
            self.edges[edge_name(source, node)] = nn.ModuleDict({module_name(name): operation})
            self._terms.append(EdgeTerm(name, source, node, operation))

    def drop_paths(self, drop: float, images: Tensor) -> tuple[list[EdgeTerm], Tensor | None]:
        """Draw drop path for a batch: zero terms at random for each image, but no identity.

        Args:
            drop: The probability of zeroing a term. The others are scaled up to keep the mean.
            images: The batch, of which only the length, device and dtype matter.

        Returns:
            The terms, and their weights as terms × images, or None if `drop` is 0.
        """
        if drop == 0:
            return self._terms, None
        kept = torch.empty(len(self._terms), len(images), device=images.device).bernoulli_(1 - drop)
        terms = [
            term if isinstance(term.operation, nn.Identity) else term._replace(row=row)
            for row, term in enumerate(self._terms)
        ]
        return terms, kept.to(images.dtype) / (1 - drop)


def auxiliary_head(in_channels: int, classes: int, norm: MakeNorm) -> nn.Module:
    """Build DARTS's auxiliary classifier, for maps with `in_channels` channels.

    `norm` makes a norm layer for a number of channels.
    """
    return nn.Sequential(
        nn.ReLU(),
        AdaptiveAveragePool((2, 2)),
        nn.Conv2d(in_channels, 128, 1, bias=False),
        norm(128),
        nn.ReLU(),
        nn.Conv2d(128, 768, 2, bias=False),
        norm(768),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(768, classes),
    )


class DerivedNetwork(nn.Module):
    """An image classifier made of the cells that a genotype describes."""

    def __init__(
        self,
        spec: NetworkSpec,
        channels: int,
        cells: int,
        genotype: CellGenotype,
        drop_path: float = 0.0,
        ramp_drop_path: bool = False,
        auxiliary: bool = False,
    ) -> None:
        """Build the stem, the cells and the head.

        Args:
            spec: The images' shape, the number of classes and the kind of norm.
            channels: The width of the first cells. It doubles at each reduce cell.
            cells: The number of cells.
            genotype: Names each cell kind's edges and their operations.
            drop_path: The probability that training zeroes an edge for an image.
            ramp_drop_path: Whether `anneal` raises that probability linearly from 0.
            auxiliary: Whether training also uses a second classifier, two thirds of the way in.
        """
        super().__init__()
        seed = int(torch.randint(2**62, (), device="cpu"))
        norm = partial(make_norm, spec.norm)
        shapes = cell_shapes(spec, channels, cells)
        self.stem = Stem(spec, channels)
        self.cells = nn.ModuleList(DerivedCell(shape, genotype, norm) for shape in shapes)
        self.head = nn.Linear(shapes[-1].out_channels, spec.classes)
        self.auxiliary_cell = 2 * cells // 3
        width = shapes[self.auxiliary_cell].out_channels
        self.auxiliary = auxiliary_head(width, spec.classes, norm) if auxiliary else None
        self.final_drop_path = drop_path
        self.ramp_drop_path = ramp_drop_path
        self.drop_path = drop_path
        edges = (edge for kind in CELL_KINDS for edge in genotype.edges(kind))
        self.own_operations = any(is_user_operation(name) for name, _, _ in edges)
        self._initialise_by_name(seed)

    def _initialise_by_name(self, seed: int) -> None:
        """Redraw each convolution's and linear layer's weights from `seed` and the layer's name.

        A tensor so starts the same in every genotype that has it, which weight sharing needs.
        """
        for name, module in self.named_modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                with seeded_torch(stream(seed, name)):
                    module.reset_parameters()

    def anneal(self, progress: float) -> None:
        """Set the drop path probability for `progress`, which goes from 0 to 1 in training."""
        self.drop_path = self.final_drop_path * (progress if self.ramp_drop_path else 1)

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """Return a batch's logits, and in training also the auxiliary head's, if there is one."""
        older, newer = self.stem(images)
        level = level_for(newer, self.own_operations)
        older, newer = level.enter(older), level.enter(newer)
        auxiliary = self.auxiliary if self.training else None
        midway = []  # the auxiliary head's input, if that head runs
        for index, cell in enumerate(cast(Iterable[DerivedCell], self.cells)):
            terms, weights = cell.drop_paths(self.drop_path if self.training else 0.0, images)
            older, newer = newer, level.cell(cell, older, newer, terms, weights)
            if auxiliary is not None and index == self.auxiliary_cell:
                midway.append(newer)
        features, *midway = level.leave(newer, *midway)
        logits = self.head(features.mean((2, 3)))
        return logits if auxiliary is None else (logits, auxiliary(*midway))
