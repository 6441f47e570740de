"""The plainest way to compute a DARTS cell: one PyTorch module after another, in `channels_last`.

Each node of a cell is a weighted sum of terms, and a term is an operation on an earlier node. Under
PC-DARTS only 1 / `groups` of the channels go through the operations, and the others bypass them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fednas.models.operations import Bypass
from fednas.models.pooling import layout_for
from fednas.models.skeleton import Cell, EdgeTerm
from fednas.models.space import NODES


def shuffle_channels(mixed: Tensor, bypassed: Tensor, groups: int) -> Tensor:
    """Join a node's channels, and interleave their `groups` groups as PC-DARTS does.

    The shuffle is linear, so doing it once for a node equals doing it on each of its edges.

    Args:
        mixed: The sum over the node's edges of the channels that went through the operations.
        bypassed: The same sum of the other channels.
    """
    joined = torch.cat([mixed, bypassed], dim=1)
    interleaved = joined.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)
    if joined.is_cpu:  # where another layout would round differently
        return interleaved
    return interleaved.contiguous(memory_format=layout_for(joined))


class Termwise:
    """A backend that computes cells term by term, which suits those with few terms."""

    def enter(self, x: Tensor) -> Tensor:
        """Put the maps that enter the first cell into the device's preferred memory format."""
        return x.contiguous(memory_format=layout_for(x))

    def cell(
        self,
        cell: Cell,
        older: Tensor,
        newer: Tensor,
        terms: Sequence[EdgeTerm],
        weights: Tensor | None,
    ) -> Tensor:
        """Compute one cell's output, by calling each term's module and adding up the results.

        Args:
            cell: Holds the layers and the shape.
            older: The output of the cell two before.
            newer: The output of the cell before.
            terms: The summands of its nodes, in the order of those nodes.
            weights: A row for each term's `row`, with one column or one for each image. Or None.
        """
        nodes = [cell.older(older), cell.newer(newer)]
        width = cell.shape.channels // cell.groups
        rows: Sequence[Tensor] = []
        if weights is not None:
            rows = weights.to(nodes[0].dtype)[..., None, None, None].unbind()
        for node in NODES:
            mixed = bypassed = None
            for term in terms:
                if term.node != node:
                    continue
                is_bypass = isinstance(term.operation, Bypass)
                x = nodes[term.source]
                if cell.groups > 1:
                    x = x[:, width:] if is_bypass else x[:, :width]
                x = term.operation(x)
                if term.norm is not None:
                    x = term.norm(x)
                if term.row is not None:
                    x = x * rows[term.row]
                if is_bypass:
                    bypassed = x if bypassed is None else bypassed + x
                else:
                    mixed = x if mixed is None else mixed + x
            assert mixed is not None
            nodes.append(
                mixed if bypassed is None else shuffle_channels(mixed, bypassed, cell.groups)
            )
        return torch.cat([nodes[node] for node in NODES], dim=1)

    def leave(self, *outputs: Tensor) -> Sequence[Tensor]:
        """Return the cells' `outputs` unchanged, since they are ordinary tensors already."""
        return outputs
