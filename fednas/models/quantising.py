"""Storing an ONNX network's weights as int8, which become float32 again as the file is loaded.

Activations stay in float32: quantised, they ruin MobileNets and EfficientNets.
"""

from collections.abc import Iterable
from copy import deepcopy

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fednas.models.onnx_file import INPUT
from fednas.models.onnx_runtime import session

# A layer with fewer inputs to each output, such as a stem or a depthwise one, is stored as float16.
MIN_INPUTS = 8
LAYER_TYPES = ("Conv", "Gemm", "MatMul")


def quantise(model: onnx.ModelProto, images: Iterable[np.ndarray]) -> onnx.ModelProto:
    """Return a copy of an ONNX model with compressed weights, and nodes that restore them.

    Args:
        images: Calibration images, normalised, each channels × height × width.
    """
    model = deepcopy(model)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    layers = {  # by the name of their weight
        node.input[1]: node
        for node in model.graph.node
        if node.op_type in LAYER_TYPES and node.input[1] in stored
    }
    input_norms = _measure_input_norms(model, list(layers.values()), images)
    restoring: list[onnx.NodeProto] = []
    for name, node in layers.items():
        factors = _factorise(numpy_helper.to_array(stored[name]), node, input_norms[name])
        if not factors:
            continue
        # Short names, as a small network's would otherwise take a tenth of its file.
        names = [f"q{len(restoring)}{letter}" for letter in "abc"[: len(factors)]]
        model.graph.initializer.remove(stored[name])
        model.graph.initializer.extend(map(numpy_helper.from_array, factors, names))
        restoring += _product_nodes(names, name)
    nodes = [*restoring, *deepcopy(model.graph.node)]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def _factorise(
    weight: np.ndarray, node: onnx.NodeProto, input_norms: np.ndarray
) -> list[np.ndarray]:
    """Write a layer's weight as small arrays whose product approximates it.

    Args:
        node: The layer, whose type says which axes of `weight` are its inputs and outputs.
        input_norms: How large each of its input channels is on the calibration images.

    Returns:
        The int8 values, a step for each output and a scale for each input. Or only the weight in
        float16, if it has few inputs. Or nothing, if float16 would overflow too.
    """
    is_transposed = any(option.name == "transB" and option.i for option in node.attribute)
    output_axis, input_axis = (0, 1) if node.op_type == "Conv" or is_transposed else (1, 0)
    if weight.ndim > 1 and weight.shape[input_axis] == len(input_norms) >= MIN_INPUTS:
        # An input with large values gets finer steps, as its errors count for more.
        largest = _max_magnitude(weight / _max_magnitude(weight, output_axis), input_axis)
        norms = input_norms.clip(1e-3 * input_norms.max() + 1e-12).reshape(largest.shape)
        scale = np.sqrt(largest / norms)
        step = _max_magnitude(weight / scale, output_axis) / 127
        return [np.rint(weight / scale / step).astype(np.int8), step, scale]
    if np.abs(weight).max() < np.finfo(np.float16).max:
        return [weight.astype(np.float16)]
    return []


def _product_nodes(factor_names: list[str], product_name: str) -> list[onnx.NodeProto]:
    """Make the nodes that cast the first named tensor to float32 and multiply it by the others."""
    first, *others = factor_names
    results = [*(name.upper() for name in others), product_name]
    nodes = [helper.make_node("Cast", [first], results[:1], to=onnx.TensorProto.FLOAT)]
    for value, factor, product in zip(results[:-1], others, results[1:], strict=True):
        nodes.append(helper.make_node("Mul", [value, factor], [product]))
    return nodes


def _measure_input_norms(
    model: onnx.ModelProto, layers: list[onnx.NodeProto], images: Iterable[np.ndarray]
) -> dict[str, np.ndarray]:
    """Run the model on the images, and return the L2 norm of each input channel of each layer.

    The result is keyed by the name of the layer's weight.
    """
    input_names = list(dict.fromkeys(layer.input[0] for layer in layers))
    watched = deepcopy(model)
    watched.graph.output.extend(onnx.ValueInfoProto(name=name) for name in input_names)
    runtime = session(watched.SerializeToString())
    squares: dict[str, np.ndarray] = {}
    for image in images:
        outputs = runtime.run(input_names, {INPUT: image[None]})
        activations = dict(zip(input_names, outputs, strict=True))
        for layer in layers:
            input_name, weight_name = layer.input[:2]
            channel_axis = 1 if layer.op_type == "Conv" else -1
            values = np.moveaxis(activations[input_name], channel_axis, 0)
            by_channel = np.square(values.reshape(len(values), -1)).sum(1)
            squares[weight_name] = squares.get(weight_name, 0) + by_channel
    return {name: np.sqrt(total) for name, total in squares.items()}


def _max_magnitude(weight: np.ndarray, axis: int) -> np.ndarray:
    """Return the largest |weight| at each index of `axis`, with the other axes of length 1."""
    others = tuple(other for other in range(weight.ndim) if other != axis)
    return np.abs(weight).max(others, keepdims=True).clip(1e-12)
