"""What the supernet and the derived network have in common: the stem and the cells' frame."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from fednas.models.operations import FactorizedReduce, MakeNorm, Pointwise
from fednas.models.space import INPUTS, NODES
from fednas.models.spec import NetworkSpec, make_norm

STEM_MULTIPLIER = 3
FEWEST_WITH_NORMAL_CELL = 3  # in a network of one or two cells, every cell reduces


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


class Term(NamedTuple):
    """One summand of a node: weights[row] · norm(operation(source))."""

    name: str
    source: int
    node: int
    operation: nn.Module
    row: int | None = None
    norm: nn.Module | None = None  # the supernet's pools have one


class Cell(nn.Module):
    """Holds a cell's weights. A level computes it: see `fednas.models.levels`."""

    def __init__(self, shape: CellShape, norm: MakeNorm, groups: int = 1) -> None:
        super().__init__()
        self.shape = shape
        self.groups = groups  # one in this many channels meets the operations
        # These bring the two earlier cells' outputs to this cell's width and size.
        older = FactorizedReduce if shape.follows_reduction else Pointwise
        self.older = older(shape.older_channels, shape.channels, norm)
        self.newer = Pointwise(shape.newer_channels, shape.channels, norm)
        # Named by edge and operation, so different genotypes agree on what they share.
        self.edges = nn.ModuleDict()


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
