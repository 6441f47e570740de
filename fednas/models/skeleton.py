"""What the supernet and the derived network have in common: the stem and the cells' frame.

Both are stacks of DARTS cells. A cell is a small graph of feature maps, its nodes. Nodes 0 and 1
are its inputs, `older` and `newer`: the outputs of the two cells before it. Each later node sums
operations on earlier ones, and the cell's output joins those later nodes along the channels.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from fednas.models.operations import FactorizedReduce, MakeNorm, Pointwise
from fednas.models.space import INPUTS, NODES
from fednas.models.spec import NetworkSpec, make_norm

STEM_MULTIPLIER = 3  # for small images, the stem is this many times as wide as the first cell
FEWEST_WITH_NORMAL_CELL = 3  # in a network of one or two cells, every cell reduces


@dataclass(frozen=True)
class CellShape:
    """The channel counts of one cell, and whether it changes the size of the maps."""

    older_channels: int  # of the input from two cells before
    newer_channels: int  # of the input from the cell before
    channels: int  # of each node
    reduces: bool  # whether it halves the size of the maps
    follows_reduction: bool  # whether the older input is twice as large as the newer

    @property
    def kind(self) -> str:
        """The kind of cell: "reduce" if it halves the size, and otherwise "normal"."""
        return "reduce" if self.reduces else "normal"

    @property
    def out_channels(self) -> int:
        """The channels of the cell's output, which joins all its computed nodes."""
        return len(NODES) * self.channels

    def stride(self, source: int) -> int:
        """Return the stride of the edges that leave node `source`: 2 at a reduce cell's inputs."""
        return 2 if self.reduces and source < INPUTS else 1


def cell_shapes(spec: NetworkSpec, channels: int, cells: int) -> list[CellShape]:
    """List the shapes of a network's cells. Those at one and two thirds of the depth reduce.

    Args:
        spec: Its image size decides the stem, and so the first cell's inputs.
        channels: The width of the first cells. It doubles at each reduce cell.
        cells: The number of cells.
    """
    older = newer = channels if spec.large_images else STEM_MULTIPLIER * channels
    # The large stem's two outputs differ in size, as those after a reduction cell do.
    follows_reduction = spec.large_images
    shapes = []
    for index in range(cells):
        reduces = index in (cells // 3, 2 * cells // 3)
        if reduces:
            channels *= 2
        shapes.append(CellShape(older, newer, channels, reduces, follows_reduction))
        older, newer = newer, shapes[-1].out_channels
        follows_reduction = reduces
    return shapes


class EdgeTerm(NamedTuple):
    """One summand of a node, which is weights[row] · norm(operation(source))."""

    name: str  # of the operation
    source: int  # the node that it reads
    node: int  # the node that it is added to
    operation: nn.Module
    row: int | None = None  # its row in the table of weights, or None for a weight of 1
    norm: nn.Module | None = None  # the supernet's pools have one


class Cell(nn.Module):
    """A container for a cell's layers. It has no `forward`: `fednas.models.levels` computes it."""

    def __init__(self, shape: CellShape, norm: MakeNorm, groups: int = 1) -> None:
        """Build the layers that prepare the cell's two inputs. A subclass fills in the edges.

        Args:
            norm: Makes a norm layer for a number of channels.
            groups: The operations see only 1 / `groups` of the channels, as in PC-DARTS.
        """
        super().__init__()
        self.shape = shape
        self.groups = groups  # one in this many channels goes through the operations
        # These bring the two earlier cells' outputs to this cell's width and size.
        older = FactorizedReduce if shape.follows_reduction else Pointwise
        self.older = older(shape.older_channels, shape.channels, norm)
        self.newer = Pointwise(shape.newer_channels, shape.channels, norm)
        # Named by edge and operation, so different genotypes agree on what they share.
        self.edges = nn.ModuleDict()


class Stem(nn.Module):
    """The first layers, which turn images into the first cell's two inputs."""

    def __init__(self, spec: NetworkSpec, channels: int) -> None:
        """Build one convolution for small images, or three of stride 2 for large ones.

        Args:
            spec: The images' shape and the kind of norm.
            channels: The width of the first cells.
        """
        super().__init__()

        def conv_and_norm(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
            """Build a 3×3 convolution from `inputs` to `outputs` channels, and its norm."""
            convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
            return [convolution, make_norm(spec.norm, outputs)]

        if spec.large_images:
            half = channels // 2
            self.older = nn.Sequential(
                *conv_and_norm(spec.in_channels, half, 2),
                nn.ReLU(),
                *conv_and_norm(half, channels, 2),
            )
            self.newer = nn.Sequential(nn.ReLU(), *conv_and_norm(channels, channels, 2))
        else:
            self.older = nn.Sequential(
                *conv_and_norm(spec.in_channels, STEM_MULTIPLIER * channels, 1)
            )
            self.newer = nn.Sequential()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first cell's older and newer input, for a batch of images."""
        older = self.older(images)
        return older, self.newer(older)
