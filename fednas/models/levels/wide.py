"""Level 1 for the supernet: one wide call for all the edges that leave a node.

The edges lie side by side along the channels, ordered by node and then by source. Grouped
convolutions keep them apart, and one norm covers many candidates. A GPU spends most of a plain step
on starting small operations, so their number matters more than their size.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fednas.models.dense_convolution import strided_pointwise
from fednas.models.depthwise import depthwise
from fednas.models.levels.termwise import Termwise, shuffled
from fednas.models.norms import scale_and_shift
from fednas.models.operations import Bypass, FactorizedReduce, Separable, odd_pixels
from fednas.models.skeleton import Cell, Term
from fednas.models.space import EDGES, INPUTS, NODES
from fednas.on_device import constant

# The sources whose edges are computed together. Both inputs are ready from the start.
WAVES = (tuple(range(INPUTS)), *((node,) for node in NODES[:-1]))


class Wide(Termwise):
    def __init__(self) -> None:
        # Each batch's means and variances, with the BatchNorms that they are for.
        self._statistics: list[tuple[Tensor, list[Any]]] = []

    def cell(
        self,
        cell: Cell,
        older: Tensor,
        newer: Tensor,
        terms: Sequence[Term],
        weights: Tensor | None,
    ) -> Tensor:
        candidates = [term for term in terms if not isinstance(term.operation, Bypass)]
        # Nothing is gained with a term an edge or fewer, and a trace cannot follow the lists.
        if weights is None or len(candidates) <= len(EDGES) or torch.jit.is_tracing():
            return super().cell(cell, older, newer, terms, weights)
        nodes, width = [cell.older(older), cell.newer(newer)], cell.shape.channels // cell.groups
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
            nodes.append(shuffled(total, bypassed[finished], cell.groups) if bypassed else total)
        return _join(nodes[INPUTS:])

    def leave(self, *outputs: Tensor) -> Sequence[Tensor]:
        """Moves all the running statistics, in a few calls."""
        if self._statistics:
            norms = [norm for _, some in self._statistics for norm in some]
            batch = torch.cat([moments for moments, _ in self._statistics], dim=1).flatten()
            running = [norm.running_mean for norm in norms] + [norm.running_var for norm in norms]
            latest = batch.split([norm.num_features for norm in norms] * 2)
            torch._foreach_lerp_(running, latest, [norm.momentum for norm in norms] * 2)
            torch._foreach_add_([norm.num_batches_tracked for norm in norms], 1)
        return outputs

    def _mix(self, x: Tensor, terms: list[Term], weights: Tensor, width: int) -> Tensor:
        """Each edge's weighted sum of its candidates. x holds each source once."""
        by_name = defaultdict(list)
        for term in terms:
            by_name[term.name].append(term)
        edges = len(terms) // len(by_name)
        copies = edges * width // x.shape[1]
        active = _join([x] * copies).relu()

        def of_kind(*kinds: type) -> list[list[Any]]:
            return [same for same in by_name.values() if isinstance(same[0].operation, kinds)]

        def scales(terms: list[Term]) -> Tensor:
            """The terms' weights, for each of their channels."""
            rows = tuple([term.row for term in terms for _ in range(width)])
            # Not `expand`: BatchNorm's backward pass on the CPU misreads a scale of stride 0.
            return weights[:, 0].index_select(0, constant(rows, x.device))

        twice, once = of_kind(nn.Sequential), of_kind(Separable)
        inputs = [active] * len(once)
        layers = [[term.operation for term in same] for same in once]
        if twice:
            firsts = [[term.operation[0] for term in same] for same in twice]
            halfway = _separable([active] * len(twice), firsts)
            halfway = self._normalise(halfway, [layer.norm for same in firsts for layer in same])
            inputs += halfway.relu().chunk(len(twice), dim=1)
            layers += [[term.operation[1] for term in same] for same in twice]

        # Everything that ends in a norm goes through one, whose scale is the mixing weight.
        pieces = [_separable(inputs, layers)] if layers else []
        norms = [layer.norm for same in layers for layer in same]
        pools, reductions = of_kind(nn.MaxPool2d, nn.AvgPool2d), of_kind(FactorizedReduce)
        for same in pools:
            pieces += [same[0].operation(x)] * copies
            norms += [term.norm for term in same]
        for same in reductions:
            pieces += _reduced(active, [term.operation for term in same])
            norms += [term.operation.norm for term in same]
        summands: list[Tensor] = []
        if normed := [term for same in once + twice + pools + reductions for term in same]:
            summands += self._normalise(_join(pieces), norms, scales(normed)).split(
                edges * width, 1
            )
        for same in of_kind(nn.Identity):
            # Broadcast, so that the backward pass keeps x once and not its copies.
            scaled = x.permute(0, 2, 3, 1)[..., None, :] * scales(same).to(x.dtype).view(copies, -1)
            summands.append(scaled.flatten(3).permute(0, 3, 1, 2))
        return sum(summands[1:], summands[0])

    def _normalise(self, x: Tensor, norms: list[Any], scale: Tensor | None = None) -> Tensor:
        """Each norm on its own share of the channels."""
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
        # With a momentum of 1, `moments` becomes this batch's own mean and variance.
        mean, variance = moments.unbind()
        scale, shift = scale_and_shift(mean, scale)
        return F.batch_norm(x, mean, variance, scale, shift, True, momentum=1.0, eps=first.eps)


def _join(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim=1)


def _separable(inputs: list[Tensor], layers: list[list[Any]]) -> Tensor:
    """A depthwise convolution for each candidate, then one pointwise convolution for all."""
    filtered = []
    for x, same in zip(inputs, layers, strict=True):
        first, weight = same[0].depthwise, torch.cat([layer.depthwise.weight for layer in same])
        filtered.append(depthwise(x, weight, first.stride[0], first.dilation[0]))
    weights = [layer.pointwise.weight for same in layers for layer in same]
    return F.conv2d(_join(filtered), torch.cat(weights), groups=len(weights))


def _reduced(active: Tensor, layers: list[Any]) -> list[Tensor]:
    """The two halves of each edge's factorized reduce, in turn."""
    edges = len(layers)
    even = torch.cat([layer.even.weight for layer in layers])
    odd = torch.cat([layer.odd.weight for layer in layers])
    evens = strided_pointwise(active, even, 2, edges).chunk(edges, dim=1)
    odds = strided_pointwise(odd_pixels(active), odd, 2, edges).chunk(edges, dim=1)
    return [half for pair in zip(evens, odds, strict=True) for half in pair]


def _add_bypasses(
    sums: dict[int, Tensor], source: int, x: Tensor, terms: Sequence[Term], weights: Tensor
) -> None:
    leaving = [term for term in terms if term.source == source and type(term.operation) is Bypass]
    x = leaving[0].operation(x)
    for term in leaving:
        share = x * weights[term.row].to(x.dtype)
        sums[term.node] = sums[term.node] + share if term.node in sums else share
