"""A network as one ONNX file that takes any number of images."""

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

INPUT, OUTPUT, BATCH = "images", "logits", "batch"
OPTIONS: dict[str, Any] = {"input_names": [INPUT], "opset_version": 18}
CARD_KEY = "fednas"


def to_onnx(
    network: nn.Module, channels: int, size: tuple[int, int], outputs: Sequence[str] = (OUTPUT,)
) -> onnx.ModelProto:
    """Write a network's graph. `outputs` names the tensors that it returns."""
    # Two images, because a size of one would be taken for a constant.
    example = torch.zeros(2, channels, *size, device=next(network.parameters()).device)
    network.eval()
    if isinstance(network, SearchNetwork):
        network = _FixedMixing(network).eval()
    # One module for each operation: the plainest graph, in which a runtime can fold every norm.
    with _quiet(), torch.no_grad(), forced(Termwise):
        try:
            return _traced(network, example, outputs)
        except Exception:  # whatever the tracer cannot do, or a PyTorch that has dropped it
            return _captured(network, example, outputs)


def with_card(model: onnx.ModelProto, card_text: str) -> bytes:
    onnx.helper.set_model_props(model, {CARD_KEY: card_text})
    return model.SerializeToString()


def _traced(network: nn.Module, example: Tensor, outputs: Sequence[str]) -> onnx.ModelProto:
    """PyTorch's older exporter, which is some twenty times quicker on a supernet."""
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


def _captured(network: nn.Module, example: Tensor, outputs: Sequence[str]) -> onnx.ModelProto:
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
    for end in (*model.graph.input, *model.graph.output):
        end.type.tensor_type.shape.dim[0].dim_param = BATCH
    return model


class _FixedMixing(nn.Module):
    """A supernet at its present α. An exporter cannot follow choices that depend on α's values."""

    def __init__(self, network: SearchNetwork) -> None:
        super().__init__()
        self.supernet = network.supernet
        with torch.no_grad():
            self.mixing = network.architecture()

    def forward(self, images: Tensor) -> Tensor:
        return self.supernet(images, self.mixing)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters remark on their own internals."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    # A tracer that fails prints its whole graph from C++, and PyTorch has no switch for that.
    core: Any = torch._C
    printer, core._jit_onnx_log = getattr(core, "_jit_onnx_log", None), lambda *_: None
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        core._jit_onnx_log = printer
        logger.setLevel(level)
