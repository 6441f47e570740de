"""Level 1 for cells with few terms: each operation's own module, in `channels_last`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fednas.models.operations import Bypass
from fednas.models.pooling import layout_for
from fednas.models.skeleton import Cell, Term
from fednas.models.space import NODES


def shuffled(mixed: Tensor, bypassed: Tensor, groups: int) -> Tensor:
    """PC-DARTS's channel shuffle. It is linear, so once for a node does for all its edges."""
    joined = torch.cat([mixed, bypassed], dim=1)
    interleaved = joined.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)
    if joined.is_cpu:  # where another layout would round differently
        return interleaved
    return interleaved.contiguous(memory_format=layout_for(joined))


class Termwise:
    def enter(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=layout_for(x))

    def cell(
        self,
        cell: Cell,
        older: Tensor,
        newer: Tensor,
        terms: Sequence[Term],
        weights: Tensor | None,
    ) -> Tensor:
        nodes = [cell.older(older), cell.newer(newer)]
        width = cell.shape.channels // cell.groups
        rows = [] if weights is None else weights.to(nodes[0].dtype)[..., None, None, None].unbind()
        for node in NODES:
            sums: dict[bool, Tensor] = {}
            for term in (term for term in terms if term.node == node):
                x, bypasses = nodes[term.source], isinstance(term.operation, Bypass)
                if cell.groups > 1:
                    x = x[:, width:] if bypasses else x[:, :width]
                x = term.operation(x)
                x = x if term.norm is None else term.norm(x)
                x = x if term.row is None else x * rows[term.row]
                sums[bypasses] = sums[bypasses] + x if bypasses in sums else x
            nodes.append(
                shuffled(sums[False], sums[True], cell.groups) if True in sums else sums[False]
            )
        return torch.cat([nodes[node] for node in NODES], dim=1)

    def leave(self, *outputs: Tensor) -> Sequence[Tensor]:
        return outputs
