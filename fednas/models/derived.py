"""The network that a genotype describes."""

from functools import partial

import torch
from torch import Tensor, nn

from fednas.models.genotype import Genotype
from fednas.models.operations import MakeNorm, make_operation
from fednas.models.skeleton import CellShape, Stem, cell_shapes, make_inputs
from fednas.models.space import NODES, edge_name
from fednas.models.spec import NetworkSpec, make_norm
from fednas.seeding import seeded_torch, stream


def drop_path(x: Tensor, probability: float) -> Tensor:
    """Drop each image's whole path with that probability, keeping the expectation."""
    keep = 1 - probability
    return x * x.new_empty(len(x), 1, 1, 1).bernoulli_(keep).div_(keep)


class DerivedCell(nn.Module):
    def __init__(self, shape: CellShape, genotype: Genotype, norm: MakeNorm) -> None:
        super().__init__()
        self.older, self.newer = make_inputs(shape, norm)
        self.wiring = list(genotype.edges(shape.kind))
        # Named by edge and operation, so different genotypes agree on what they share.
        self.edges = nn.ModuleDict()
        for name, source, node in self.wiring:
            operation = make_operation(name, shape.channels, shape.stride(source), norm)
            self.edges[edge_name(source, node)] = nn.ModuleDict({name: operation})

    def forward(self, older: Tensor, newer: Tensor, drop: float) -> Tensor:
        nodes = {0: self.older(older), 1: self.newer(newer)}
        for name, source, node in self.wiring:
            operation = self.edges[edge_name(source, node)].get_submodule(name)
            term = operation(nodes[source])
            if drop > 0 and not isinstance(operation, nn.Identity):
                term = drop_path(term, drop)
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
    """Gives logits. While training with an auxiliary head, it gives that head's logits too."""

    def __init__(
        self,
        spec: NetworkSpec,
        channels: int,
        cells: int,
        genotype: Genotype,
        drop_path: float = 0.0,
        ramp_drop_path: bool = False,
        auxiliary: bool = False,
    ) -> None:
        super().__init__()
        seed = int(torch.randint(2**62, ()))
        norm = partial(make_norm, spec.norm)
        shapes = cell_shapes(spec, channels, cells)
        self.stem = Stem(spec, channels)
        self.cells = nn.ModuleList(DerivedCell(shape, genotype, norm) for shape in shapes)
        self.head = nn.Linear(shapes[-1].out_channels, spec.classes)
        self.auxiliary_cell = 2 * cells // 3
        width = shapes[self.auxiliary_cell].out_channels
        self.auxiliary = auxiliary_head(width, spec.classes, norm) if auxiliary else None
        self.final_drop_path, self.ramp_drop_path = drop_path, ramp_drop_path
        self.drop_path = drop_path
        self._initialise_by_name(seed)

    def _initialise_by_name(self, seed: int) -> None:
        """A tensor starts the same in every genotype that has it, which weight sharing needs."""
        for name, module in self.named_modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                with seeded_torch(stream(seed, name)):
                    module.reset_parameters()

    def anneal(self, progress: float) -> None:
        self.drop_path = self.final_drop_path * (progress if self.ramp_drop_path else 1)

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        older, newer = self.stem(images)
        auxiliary_logits = None
        for index, cell in enumerate(self.cells):
            older, newer = newer, cell(older, newer, self.drop_path if self.training else 0.0)
            if self.training and self.auxiliary is not None and index == self.auxiliary_cell:
                auxiliary_logits = self.auxiliary(newer)
        logits = self.head(newer.mean((2, 3)))
        return logits if auxiliary_logits is None else (logits, auxiliary_logits)
