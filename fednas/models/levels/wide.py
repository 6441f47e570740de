"""Computing a supernet's DARTS cell with one wide PyTorch call for all edges that leave a node.

Each node of a cell is a weighted sum of terms, one for each candidate operation on each incoming
edge. Here the edges lie side by side along the channels, ordered by target and then by source.
Grouped convolutions keep them apart, and one norm covers many candidates. A GPU spends most of a
plain step on starting small operations, so their number matters more than their size.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fednas.models.dense_convolution import strided_pointwise
from fednas.models.depthwise import depthwise
from fednas.models.levels.termwise import Termwise, shuffle_channels
from fednas.models.norms import scale_and_shift
from fednas.models.operations import Bypass, FactorizedReduce, Separable, odd_pixels
from fednas.models.skeleton import Cell, EdgeTerm
from fednas.models.space import EDGES, INPUTS, NODES
from fednas.on_device import constant

# The sources whose edges are computed together. Both inputs are ready from the start.
WAVES = (tuple(range(INPUTS)), *((node,) for node in NODES[:-1]))


class Wide(Termwise):
    """A backend that computes the cells of one forward pass in few, wide calls."""

    def __init__(self) -> None:
        """Start a forward pass, with no batch statistics gathered yet."""
        # Each batch's means and variances, with the BatchNorms that they are for.
        self._statistics: list[tuple[Tensor, list[Any]]] = []

    def cell(
        self,
        cell: Cell,
        older: Tensor,
        newer: Tensor,
        terms: Sequence[EdgeTerm],
        weights: Tensor | None,
    ) -> Tensor:
        """Compute one cell's output, with one batch of edges for each of `WAVES`.

        Args:
            cell: Holds the layers and the shape.
            older: The output of the cell two before.
            newer: The output of the cell before.
            terms: The summands of its nodes, in the order of those nodes.
            weights: A row for each term's `row`, with one column or one for each image. Or None.
        """
        candidates = [term for term in terms if not isinstance(term.operation, Bypass)]
        # Nothing is gained with a term an edge or fewer, and a trace cannot follow the lists.
        if weights is None or len(candidates) <= len(EDGES) or torch.jit.is_tracing():
            return super().cell(cell, older, newer, terms, weights)
        nodes = [cell.older(older), cell.newer(newer)]
        width = cell.shape.channels // cell.groups
        # By node, the sums so far of the channels that go through the candidates, and of the rest.
        mixed: dict[int, Tensor] = {}
        bypassed: dict[int, Tensor] = {}
        for wave, finished in zip(WAVES, NODES, strict=True):
            sources = [nodes[source] for source in wave]
            if cell.groups > 1:
                for index, source in enumerate(wave):
                    sources[index], rest = nodes[source].tensor_split([width], dim=1)
                    _add_bypasses(bypassed, source, rest, terms, weights)
            leaving = [term for term in candidates if term.source in wave]
            edges = self._mix(_join(sources), leaving, weights, width).split(width, 1)
            for index, edge in enumerate(edges):
                node = finished + index // len(wave)
                mixed[node] = mixed[node] + edge if node in mixed else edge
            total = mixed[finished]
            nodes.append(
                shuffle_channels(total, bypassed[finished], cell.groups) if bypassed else total
            )
        return _join(nodes[INPUTS:])

    def leave(self, *outputs: Tensor) -> Sequence[Tensor]:
        """Update all the pass's batch norm statistics in a few calls, and return `outputs`."""
        if self._statistics:
            norms = [norm for _, group in self._statistics for norm in group]
            batch = torch.cat([moments for moments, _ in self._statistics], dim=1).flatten()
            running = [norm.running_mean for norm in norms] + [norm.running_var for norm in norms]
            latest = batch.split([norm.num_features for norm in norms] * 2)
            torch._foreach_lerp_(running, latest, [norm.momentum for norm in norms] * 2)
            torch._foreach_add_([norm.num_batches_tracked for norm in norms], 1)
        return outputs

    def _mix(self, x: Tensor, terms: list[EdgeTerm], weights: Tensor, width: int) -> Tensor:
        """Compute each edge's weighted sum of its candidates, with the edges along the channels.

        Args:
            x: The source nodes side by side, each once.
            terms: Every candidate on every edge that leaves those nodes.
            weights: The column of mixing weights, which a term's `row` indexes.
            width: The channels of one edge.
        """
        by_name = defaultdict(list)
        for term in terms:
            by_name[term.name].append(term)
        edges = len(terms) // len(by_name)
        copies = edges * width // x.shape[1]
        rectified = _join([x] * copies).relu()

        def candidates_of_type(*kinds: type) -> list[list[Any]]:
            """For each candidate whose module is one of `kinds`, list its terms on all edges."""
            return [
                on_edges
                for on_edges in by_name.values()
                if isinstance(on_edges[0].operation, kinds)
            ]

        def scales(terms: list[EdgeTerm]) -> Tensor:
            """Return the terms' mixing weights in a row, each repeated for its channels."""
            rows = tuple([term.row for term in terms for _ in range(width)])
            # Not `expand`: BatchNorm's backward pass on the CPU misreads a scale of stride 0.
            return weights[:, 0].index_select(0, constant(rows, x.device))

        # sep_conv applies a separable convolution twice, and dil_conv once.
        twice = candidates_of_type(nn.Sequential)
        once = candidates_of_type(Separable)
        inputs = [rectified] * len(once)
        layers = [[term.operation for term in on_edges] for on_edges in once]
        if twice:
            firsts = [[term.operation[0] for term in on_edges] for on_edges in twice]
            halfway = _separable_convolutions([rectified] * len(twice), firsts)
            halfway = self._normalise(
                halfway, [layer.norm for on_edges in firsts for layer in on_edges]
            )
            inputs += halfway.relu().chunk(len(twice), dim=1)
            layers += [[term.operation[1] for term in on_edges] for on_edges in twice]

        # Everything that ends in a norm goes through one, whose scale is the mixing weight.
        pieces = [_separable_convolutions(inputs, layers)] if layers else []
        norms = [layer.norm for on_edges in layers for layer in on_edges]
        pools = candidates_of_type(nn.MaxPool2d, nn.AvgPool2d)
        reductions = candidates_of_type(FactorizedReduce)
        for on_edges in pools:
            pieces += [on_edges[0].operation(x)] * copies
            norms += [term.norm for term in on_edges]
        for on_edges in reductions:
            pieces += _factorized_reduces(rectified, [term.operation for term in on_edges])
            norms += [term.operation.norm for term in on_edges]
        summands: list[Tensor] = []
        normed = [term for on_edges in once + twice + pools + reductions for term in on_edges]
        if normed:
            weighted = self._normalise(_join(pieces), norms, scales(normed))
            summands += weighted.split(edges * width, 1)
        for on_edges in candidates_of_type(nn.Identity):
            # Broadcast, so that the backward pass keeps x once and not its copies.
            pixels = x.permute(0, 2, 3, 1)[..., None, :]
            scaled = pixels * scales(on_edges).to(x.dtype).view(copies, -1)
            summands.append(scaled.flatten(3).permute(0, 3, 1, 2))
        return sum(summands[1:], summands[0])

    def _normalise(self, x: Tensor, norms: list[Any], scale: Tensor | None = None) -> Tensor:
        """Apply many norm layers in one call, each to its equal share of the channels of `x`.

        Args:
            norms: Group or batch norms without learned parameters, in the order of the channels.
            scale: A factor for each channel of the result, if any.
        """
        first = norms[0]
        if isinstance(first, nn.GroupNorm):
            return F.group_norm(x, len(norms), scale, None, first.eps)
        if not first.training:
            mean = torch.cat([norm.running_mean for norm in norms])
            variance = torch.cat([norm.running_var for norm in norms])
            return F.batch_norm(x, mean, variance, *scale_and_shift(mean, scale), eps=first.eps)
        moments = first.running_mean.new_zeros(2, x.shape[1])
        if first.track_running_stats:
            self._statistics.append((moments, norms))
        # With a momentum of 1, `moments` becomes this batch's mean and variance.
        mean, variance = moments.unbind()
        scale, shift = scale_and_shift(mean, scale)
        return F.batch_norm(x, mean, variance, scale, shift, True, momentum=1.0, eps=first.eps)


def _join(pieces: Sequence[Tensor]) -> Tensor:
    """Concatenate maps along the channels, without copying if there is only one."""
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim=1)


def _separable_convolutions(inputs: list[Tensor], layers: list[list[Any]]) -> Tensor:
    """Apply one depthwise convolution for each candidate, and then one 1×1 convolution for all.

    Args:
        inputs: For each candidate, its edges' inputs side by side, after the ReLU.
        layers: For each candidate, its `Separable` module on each edge. No norm is applied.
    """
    filtered = []
    for x, on_edges in zip(inputs, layers, strict=True):
        first = on_edges[0].depthwise
        weight = torch.cat([layer.depthwise.weight for layer in on_edges])
        filtered.append(depthwise(x, weight, first.stride[0], first.dilation[0]))
    weights = [layer.pointwise.weight for on_edges in layers for layer in on_edges]
    return F.conv2d(_join(filtered), torch.cat(weights), groups=len(weights))


def _factorized_reduces(rectified: Tensor, layers: list[Any]) -> list[Tensor]:
    """Apply the convolutions of several edges' `FactorizedReduce` `layers`, without their norms.

    Args:
        rectified: The edges' inputs side by side, after the ReLU.

    Returns:
        For each edge in turn, the channels from the even pixels and then those from the odd.
    """
    edges = len(layers)
    even = torch.cat([layer.even.weight for layer in layers])
    odd = torch.cat([layer.odd.weight for layer in layers])
    evens = strided_pointwise(rectified, even, 2, edges).chunk(edges, dim=1)
    odds = strided_pointwise(odd_pixels(rectified), odd, 2, edges).chunk(edges, dim=1)
    return [half for pair in zip(evens, odds, strict=True) for half in pair]


def _add_bypasses(
    sums: dict[int, Tensor], source: int, x: Tensor, terms: Sequence[EdgeTerm], weights: Tensor
) -> None:
    """Add the channels that bypass PC-DARTS's candidates to each node that one source feeds.

    Args:
        sums: By node, the bypassed channels so far. It is updated in place.
        source: The node that the edges leave.
        x: That node's bypassing channels.
        terms: All the cell's terms.
        weights: The column of mixing weights, which a term's `row` indexes.
    """
    leaving = [term for term in terms if term.source == source and type(term.operation) is Bypass]
    x = leaving[0].operation(x)
    for term in leaving:
        share = x * weights[term.row].to(x.dtype)
        sums[term.node] = sums[term.node] + share if term.node in sums else share
