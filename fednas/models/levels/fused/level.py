"""The entry point of the fused CPU kernels, which computes a network's DARTS cells with them.

Each node of a cell is a weighted sum of terms, and a term is an operation on an earlier node. A
`Tape` runs the kernels on `Maps`, which are feature maps in their layout, and records the backward
steps. A `Leaf` is a weight on that tape. PyTorch's autograd sees the whole tape as one operation.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, nn

from fednas.models.levels.fused.maps import Maps, pack, unpack
from fednas.models.levels.fused.memory import pool_for
from fednas.models.levels.fused.tape import Leaf, Tape
from fednas.models.operations import Bypass, FactorizedReduce, Pointwise, Separable, Zero
from fednas.models.pooling import AveragePool
from fednas.models.skeleton import Cell, EdgeTerm
from fednas.models.space import NODES

POOLS = nn.MaxPool2d, nn.AvgPool2d, AveragePool


class Fused:
    """A backend that computes the cells of one forward pass with the fused kernels."""

    def __init__(self, stem_output: Tensor, threads: int = 1) -> None:
        """Start a tape for batches like `stem_output`, which uses up to `threads` CPU threads."""
        images, *shape = stem_output.shape
        dtype = stem_output.new_empty(0).numpy().dtype
        self.tape = Tape(images, pool_for(tuple(shape), dtype), threads)
        self._inputs: dict[Tensor, Maps] = {}  # what has entered, with its packed form

    def enter(self, x: Tensor) -> Maps:
        """Convert an output of the stem, images × channels × height × width, to `Maps`."""
        if x not in self._inputs:
            size = x.shape[2], x.shape[3]
            tracked = self.tape.recording and x.requires_grad
            self._inputs[x] = Maps(pack(x.detach()).numpy(), size, tracked)
        return self._inputs[x]

    def cell(
        self,
        cell: Cell,
        older: Maps,
        newer: Maps,
        terms: Sequence[EdgeTerm],
        weights: Tensor | None,
    ) -> Maps:
        """Compute one cell's output, and record its steps on the tape.

        Args:
            cell: Holds the layers and the shape.
            older: The output of the cell two before.
            newer: The output of the cell before.
            terms: The summands of its nodes, in the order of those nodes.
            weights: A row for each term's `row`, with one column or one for each image. Or None.
        """
        tape = self.tape
        channels = cell.shape.channels
        groups = cell.groups
        nodes = [self._prepare_input(cell.older, older), self._prepare_input(cell.newer, newer)]
        height, width = (-(-side // cell.shape.stride(0)) for side in nodes[0].size)
        # The nodes are parts of the output, which saves joining them.
        output = tape.new_maps(cell.shape.out_channels, (height, width))
        output.values.fill(0)
        nodes += [output.part(slice(i * channels, (i + 1) * channels)) for i in range(len(NODES))]
        rows = None
        if weights is not None:
            rows = tape.leaf(weights.expand(-1, tape.images), -1, tape.images)
        share = channels // groups  # the channels that go through the operations

        @cache  # the same for every edge that leaves the node
        def read(source: int, kind: type) -> Maps:
            """Return the maps of node `source` for an operation of class `kind`. Pools run here."""
            x = nodes[source]
            stride = cell.shape.stride(source)
            if kind is Bypass:
                x = x.part(slice(share, None))
                return x if stride == 1 else tape.pool_maps(x, range(2), stride, maximum=True)
            if groups > 1:
                x = x.part(slice(share))
            if kind in POOLS:
                return tape.pool_maps(x, range(-1, 2), stride, maximum=kind is nn.MaxPool2d)
            return x

        for term in terms:
            kind: type = type(term.operation)
            if kind is Zero:
                continue
            x = read(term.source, kind)
            node = nodes[term.node]
            weight = None if rows is None or term.row is None else rows.row(term.row)
            if kind is Bypass:
                summands = [
                    tape.normalise(x.part(slice(first, first + share)), None, weight)
                    for first in range(0, channels - share, share)
                ]
            elif kind in POOLS or kind is nn.Identity:
                summands = [tape.normalise(x, term.norm, weight)]
            else:
                summands = [self._convolve_and_norm(term.operation, x, weight)]
            # Writing each group to every fourth channel is a partial edge's channel shuffle.
            for group, summand in enumerate(summands, start=1 if kind is Bypass else 0):
                tape.add(node.part(slice(group, None, groups)) if groups > 1 else node, summand)
        return output

    def leave(self, *outputs: Maps) -> Sequence[Tensor]:
        """End the pass, and return the cells' `outputs` as tensors that autograd can go through."""
        tape = self.tape
        if tape.counters:
            torch._foreach_add_(tape.counters, 1)
        leaves = [tensor for tensor, _ in tape.leaves]
        return _Recorded.apply(tape, list(self._inputs.values()), outputs, *self._inputs, *leaves)

    def _prepare_input(self, layer: nn.Module, x: Maps) -> Maps:
        """Apply `layer` to an earlier cell's output `x`, and store the result as an input node."""
        term = self._convolve_and_norm(layer, x)
        node = self.tape.new_maps(len(term.values), term.size)
        self.tape.add(node, term, accumulate=False)
        return node

    def _convolve_and_norm(self, layer: nn.Module, x: Maps, weight: Leaf | None = None) -> Maps:
        """Run a convolutional operation on `x`, with its norm.

        Args:
            layer: A `Separable`, two of them in sequence, a `Pointwise` or a `FactorizedReduce`.
            weight: A factor for each image of the result, if any.
        """
        tape = self.tape
        *parts, last = layer._modules.values()  # in the order of use, and quicker than by name
        match layer, cast(list[nn.Conv2d], parts):
            case nn.Sequential(), [first]:
                halfway = self._convolve_and_norm(first, x)
                return self._convolve_and_norm(cast(nn.Module, last), halfway, weight)
            case Separable(), [depthwise, pointwise]:
                margin = depthwise.dilation[0] * (depthwise.kernel_size[0] // 2)
                reach = range(-margin, margin + 1, depthwise.dilation[0])
                z = tape.convolve(
                    x, depthwise.stride[0], depthwise.weight, (reach, pointwise.weight)
                )
            case Pointwise(), [conv]:
                z = tape.convolve(x, 1, None, (range(1), conv.weight))
            case FactorizedReduce(), [even, odd]:
                z = tape.convolve(x, 2, None, (range(1), even.weight), (range(1, 2), odd.weight))
            case _:
                raise TypeError(f"there is no kernel for {type(layer).__name__}")
        return tape.normalise(z, last, weight)


class _Recorded(torch.autograd.Function):
    """An autograd function that ties a tape's finished results to the tensors they came from."""

    @staticmethod
    def forward(
        ctx: Any, tape: Tape, inputs: list[Maps], outputs: list[Maps], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the `outputs` as tensors, and save the tape in `ctx`.

        Args:
            inputs: The maps that entered the first cell.
            outputs: The maps that the cells have computed.
            tensors: The tensors behind `inputs`, and then those behind the tape's leaves.
        """
        ctx.record = tape, inputs, outputs
        ctx.save_for_backward(*tensors[len(inputs) :])
        return tuple(unpack(torch.from_numpy(x.values), tape.images, x.size) for x in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Rewind the tape from the outputs' `gradients`, to get those of inputs and weights."""
        if torch.is_grad_enabled() or ctx.record is None:
            raise RuntimeError(
                "The fused kernels give first derivatives, once. For create_graph or "
                "retain_graph, run the forward pass under fednas.models.levels.portable()."
            )
        _ = ctx.saved_tensors  # refuses if a weight has changed since the forward pass
        tape, inputs, outputs = ctx.record
        ctx.record = None
        for output, gradient in zip(outputs, gradients, strict=True):
            sink, begun = output.sink(tape.pool)
            sink[:] = pack(gradient).numpy() + (sink if begun else 0)
        tape.rewind()
        input_gradients = [
            unpack(torch.from_numpy(x.gradient), tape.images, x.size)
            if x.gradient is not None
            else None
            for x in inputs
        ]
        input_gradients += [torch.from_numpy(gradient) for _, gradient in tape.leaves]
        return None, None, None, *input_gradients
