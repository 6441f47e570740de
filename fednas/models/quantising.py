"""An ONNX network's weights as int8. ONNX Runtime widens them again as it loads the file.

Activations stay in float32: quantised, they ruin MobileNets and EfficientNets.
"""

from collections.abc import Iterable
from copy import deepcopy

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fednas.models.onnx_file import INPUT
from fednas.models.onnx_runtime import session

FEWEST_INPUTS = 8  # of an output. With fewer, as in a stem or a depthwise layer, float16 is used


def quantised(model: onnx.ModelProto, images: Iterable[np.ndarray]) -> onnx.ModelProto:
    """A weight is its integer × its output's step × its input's scale, which the images decide."""
    model = deepcopy(model)
    stored = {each.name: each for each in model.graph.initializer}
    kinds = ("Conv", "Gemm", "MatMul")
    layers = {
        x.input[1]: x for x in model.graph.node if x.op_type in kinds and x.input[1] in stored
    }
    sizes, widening = _input_sizes(model, list(layers.values()), images), list[onnx.NodeProto]()
    for name, node in layers.items():
        weight, size = numpy_helper.to_array(stored[name]), sizes[name]
        is_transposed = any(each.name == "transB" and each.i for each in node.attribute)
        outputs, inputs = (0, 1) if node.op_type == "Conv" or is_transposed else (1, 0)
        if weight.ndim > 1 and weight.shape[inputs] == len(size) >= FEWEST_INPUTS:
            # An input with large values gets finer steps, as its errors count for more.
            largest = _largest(weight / _largest(weight, outputs), inputs)
            scale = np.sqrt(largest / size.clip(1e-3 * size.max() + 1e-12).reshape(largest.shape))
            step = _largest(weight / scale, outputs) / 127
            parts = [np.rint(weight / scale / step).astype(np.int8), step, scale]
        elif np.abs(weight).max() < np.finfo(np.float16).max:
            parts = [weight.astype(np.float16)]
        else:
            continue
        # Short names, as a small network's would otherwise take a tenth of its file.
        names = [f"q{len(widening)}{letter}" for letter in "abc"[: len(parts)]]
        results = [*(each.upper() for each in names[1:]), name]
        model.graph.initializer.remove(stored[name])
        model.graph.initializer.extend(map(numpy_helper.from_array, parts, names))
        widening.append(helper.make_node("Cast", names[:1], results[:1], to=onnx.TensorProto.FLOAT))
        for value, factor, product in zip(results, names[1:], results[1:], strict=False):
            widening.append(helper.make_node("Mul", [value, factor], [product]))
    nodes = [*widening, *deepcopy(model.graph.node)]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def _input_sizes(
    model: onnx.ModelProto, layers: list[onnx.NodeProto], images: Iterable[np.ndarray]
) -> dict[str, np.ndarray]:
    """By each layer's weight: the norms of its input channels, over those images."""
    watched, names = deepcopy(model), list({each.input[0]: 0 for each in layers})
    watched.graph.output.extend(onnx.ValueInfoProto(name=each) for each in names)
    running, squares = session(watched.SerializeToString()), dict[str, np.ndarray]()
    for image in images:
        found = dict(zip(names, running.run(names, {INPUT: image[None]}), strict=True))
        for each in layers:
            values = np.moveaxis(found[each.input[0]], 1 if each.op_type == "Conv" else -1, 0)
            own = np.square(values.reshape(len(values), -1)).sum(1)
            squares[each.input[1]] = squares.get(each.input[1], 0) + own
    return {name: np.sqrt(each) for name, each in squares.items()}


def _largest(weight: np.ndarray, axis: int) -> np.ndarray:
    """The largest magnitude at each place along that axis."""
    others = tuple(each for each in range(weight.ndim) if each != axis)
    return np.abs(weight).max(others, keepdims=True).clip(1e-12)
