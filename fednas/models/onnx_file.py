"""Exports a torch network as one ONNX graph that takes a batch of any size.

A supernet is a network that mixes candidate operations by the architecture weights α.
"""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from fednas.errors import FedNASError
from fednas.models.architecture import SearchNetwork
from fednas.models.levels import forced
from fednas.models.levels.termwise import Termwise

INPUT = "images"
OUTPUT = "logits"
BATCH = "batch"  # the name of the first axis
OPTIONS: dict[str, Any] = {"input_names": [INPUT], "opset_version": 18}
CARD_KEY = "fednas"


def to_onnx(
    network: nn.Module, channels: int, size: tuple[int, int], outputs: Sequence[str] = (OUTPUT,)
) -> onnx.ModelProto:
    """Return a network's ONNX graph, in evaluation mode.

    Args:
        channels: Of the images that it takes.
        size: Their height and width, in pixels.
        outputs: A name for each tensor that the network returns.
    """
    # Two images, because a size of one would be taken for a constant.
    example = torch.zeros(2, channels, *size, device=next(network.parameters()).device)
    network.eval()
    if isinstance(network, SearchNetwork):
        network = _FixedMixing(network).eval()
    # One module for each operation: the plainest graph, in which a runtime can fold every norm.
    with _quiet(), torch.no_grad(), forced(Termwise):
        try:
            return _export_by_tracing(network, example, outputs)
        except Exception:  # whatever the tracer cannot do, or a PyTorch that has dropped it
            return _export_with_dynamo(network, example, outputs)


def with_card(model: onnx.ModelProto, card_text: str) -> bytes:
    """Put the JSON text that describes a model into its graph's metadata, and return the file."""
    onnx.helper.set_model_props(model, {CARD_KEY: card_text})
    return model.SerializeToString()


def _export_by_tracing(
    network: nn.Module, example: Tensor, outputs: Sequence[str]
) -> onnx.ModelProto:
    """Export with PyTorch's older, tracing exporter, which is twenty times quicker on a supernet.

    Args:
        example: A batch of the shape that the network takes.
        outputs: A name for each tensor that the network returns.
    """
    file: Any = io.BytesIO()
    with warnings.catch_warnings():
        # The tracer warns when it freezes a value, such as the batch size, into the graph. Our
        # own networks are tested to freeze only what is constant, as the image's size is.
        foreign = r"(?!torch\b|fednas\.|timm\.layers\.pos_embed)"
        warnings.filterwarnings("error", category=torch.jit.TracerWarning, module=foreign)
        axes = {name: {0: BATCH} for name in (INPUT, *outputs)}
        torch.onnx.export(
            network,
            (example,),
            file,
            output_names=list(outputs),
            dynamic_axes=axes,
            dynamo=False,
            **OPTIONS,
        )
    return onnx.load_from_string(file.getvalue())


def _export_with_dynamo(
    network: nn.Module, example: Tensor, outputs: Sequence[str]
) -> onnx.ModelProto:
    """Export with PyTorch's newer exporter, which is slow but handles more operations.

    Args:
        example: A batch of the shape that the network takes.
        outputs: A name for each tensor that the network returns.
    """
    try:
        # Given the module, older exporters would go on to ways that freeze its branches.
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        graph = torch.export.export(network, (example,), dynamic_shapes=shapes, strict=False)
        program = torch.onnx.export(
            graph, output_names=list(outputs), dynamo=True, verbose=False, **OPTIONS
        )
    except Exception as error:  # each step has errors of its own
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise FedNASError(
            f"PyTorch cannot write this network as ONNX: {cause:.300}. "
            "fednas predict and fednas.load_model work on the run's folder without an export."
        ) from error
    assert program is not None
    # Each node notes its Python stack, which holds paths of this computer.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    model = program.model_proto
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = BATCH
    return model


class _FixedMixing(nn.Module):
    """A supernet at its present α. An exporter cannot follow choices that depend on α's values."""

    def __init__(self, network: SearchNetwork) -> None:
        """Share the supernet of `network`, and fix the mixing weights that its α gives now."""
        super().__init__()
        self.supernet = network.supernet
        with torch.no_grad():
            self.mixing = network.architecture()

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of a batch of images, under the fixed mixing weights."""
        return self.supernet(images, self.mixing)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporters' logs and warnings inside the block, as they concern only internals."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    # A tracer that fails prints its whole graph from C++, and PyTorch has no switch for that.
    core: Any = torch._C
    printer = getattr(core, "_jit_onnx_log", None)
    core._jit_onnx_log = lambda *_: None
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        core._jit_onnx_log = printer
        logger.setLevel(level)
