"""Runs cells on a tape, and hands the tape to PyTorch's autograd as one operation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fednas.models.fused.maps import Maps, pack, unpack
from fednas.models.fused.memory import collector_paused, pool_for
from fednas.models.fused.tape import Leaf, Tape
from fednas.models.operations import Bypass, FactorizedReduce, Pointwise, Separable, Zero
from fednas.models.skeleton import Cell, Term
from fednas.models.space import NODES


class Fused:
    def __init__(self, first: Tensor) -> None:
        images, *shape = first.shape
        dtype = first.new_empty(0).numpy().dtype
        self.tape = Tape(images, pool_for(tuple(shape), dtype))
        self._inputs: dict[Tensor, Maps] = {}

    def enter(self, x: Tensor) -> Maps:
        if x not in self._inputs:
            size = x.shape[2], x.shape[3]
            tracked = self.tape.recording and x.requires_grad
            self._inputs[x] = Maps(pack(x.detach()).numpy(), size, tracked)
        return self._inputs[x]

    @collector_paused()
    def cell(
        self, cell: Cell, older: Maps, newer: Maps, terms: Sequence[Term], weights: Tensor | None
    ) -> Maps:
        tape, channels, groups = self.tape, cell.shape.channels, cell.groups
        nodes = [self._input(cell.older, older), self._input(cell.newer, newer)]
        height, width = (-(-side // cell.shape.stride(0)) for side in nodes[0].size)
        output = tape.new_maps(cell.shape.out_channels, (height, width))
        output.values.fill(0)
        nodes += [output.part(slice(i * channels, (i + 1) * channels)) for i in range(len(NODES))]
        rows = self._rows(weights)
        pools: dict[tuple[int, str], Maps] = {}  # the same for every edge that leaves a node

        for term in terms:
            x, node, operation = nodes[term.source], nodes[term.node], term.operation
            weight = None if term.row is None else Leaf(*(each[term.row] for each in rows))
            if isinstance(operation, Zero):
                continue
            if isinstance(operation, Bypass):
                share = channels // groups
                if (key := (term.source, term.name)) not in pools:
                    x = x.part(slice(share, None))
                    pools[key] = tape.pooled(x, range(2), 2, True) if operation.stride == 2 else x
                for group in range(1, groups):
                    x = pools[key].part(slice((group - 1) * share, group * share))
                    tape.add(
                        node.part(slice(group, None, groups)), tape.normalised(x, None, weight)
                    )
                continue
            if groups > 1:  # writing to every fourth channel is the channel shuffle
                x, node = x.part(slice(channels // groups)), node.part(slice(0, None, groups))
            if isinstance(operation, nn.MaxPool2d | nn.AvgPool2d):
                if (key := (term.source, term.name)) not in pools:
                    stride, maximum = (
                        cell.shape.stride(term.source),
                        isinstance(operation, nn.MaxPool2d),
                    )
                    pools[key] = tape.pooled(x, range(-1, 2), stride, maximum)
                tape.add(node, tape.normalised(pools[key], term.norm, weight))
            else:
                tape.add(node, self._apply(operation, x, weight))
        return output

    def leave(self, *outputs: Maps) -> Sequence[Tensor]:
        tape = self.tape
        if tape.counters:
            torch._foreach_add_(tape.counters, 1)
        leaves = [tensor for tensor, _ in tape.leaves]
        return _Recorded.apply(tape, list(self._inputs.values()), outputs, *self._inputs, *leaves)

    def _rows(self, weights: Tensor | None) -> Any:
        if weights is None:
            return None
        values, gradient = self.tape.leaf(weights.expand(-1, self.tape.images), len(weights), -1)
        return values, gradient if len(gradient) else values[:, :0]

    def _input(self, layer: nn.Module, x: Maps) -> Maps:
        term = self._apply(layer, x)
        node = self.tape.new_maps(len(term.values), term.size)
        self.tape.add(node, term, accumulate=False)
        return node

    def _apply(self, layer: nn.Module, x: Maps, weight: Leaf | None = None) -> Maps:
        tape = self.tape
        match layer:
            case Separable(depthwise=conv):
                margin = conv.dilation[0] * (conv.kernel_size[0] // 2)
                reach = range(-margin, margin + 1, conv.dilation[0])
                z = tape.convolve(x, conv.stride[0], conv.weight, (reach, layer.pointwise.weight))
            case nn.Sequential():
                first, second = layer
                return self._apply(second, self._apply(first, x), weight)
            case nn.Identity():
                return tape.normalised(x, None, weight)
            case Pointwise():
                z = tape.convolve(x, 1, None, (range(1), layer.conv.weight))
            case FactorizedReduce():
                halves = (range(1), layer.even.weight), (range(1, 2), layer.odd.weight)
                z = tape.convolve(x, 2, None, *halves)
            case _:
                raise TypeError(f"there is no kernel for {type(layer).__name__}")
        return tape.normalised(z, layer.norm, weight)


class _Recorded(torch.autograd.Function):
    """Ties results that are already computed to the tensors that they came from."""

    @staticmethod
    def forward(
        ctx: Any, tape: Tape, inputs: list[Maps], outputs: list[Maps], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.record = tape, inputs, outputs
        ctx.save_for_backward(*tensors[len(inputs) :])
        return tuple(unpack(torch.from_numpy(x.values), tape.images, x.size) for x in outputs)

    @staticmethod
    @collector_paused()
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or ctx.record is None:
            raise RuntimeError(
                "The fused kernels give first derivatives, once. For create_graph or "
                "retain_graph, run the forward pass under fednas.models.levels.portable()."
            )
        _ = ctx.saved_tensors  # refuses if a weight has changed since the forward pass
        (tape, inputs, outputs), ctx.record = ctx.record, None
        for output, gradient in zip(outputs, gradients, strict=True):
            sink, begun = output.sink(tape.pool)
            sink[:] = pack(gradient).numpy() + (sink if begun else 0)
        tape.rewind()
        found = [
            unpack(torch.from_numpy(x.gradient), tape.images, x.size)
            if x.gradient is not None
            else None
            for x in inputs
        ]
        found += [torch.from_numpy(gradient) for _, gradient in tape.leaves]
        return None, None, None, *found
