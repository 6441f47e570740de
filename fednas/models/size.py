"""How large a network is, and how much it computes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from fednas.models.architecture import SearchNetwork
from fednas.models.derived import DerivedNetwork
from fednas.models.levels import portable
from fednas.models.spec import NetworkSpec

WITH_GRADIENTS = 3  # the forward pass, and twice that on the way back


def count_parameters(network: nn.Module) -> int:
    """The weights used to predict, which leaves out α and an auxiliary head."""
    if isinstance(network, SearchNetwork):
        network = network.supernet
    total = sum(parameter.numel() for parameter in network.parameters())
    if isinstance(network, DerivedNetwork) and network.auxiliary is not None:
        total -= count_parameters(network.auxiliary)
    return total


def count_macs(network: nn.Module, spec: NetworkSpec) -> int:
    """The multiply-accumulates of convolutions, matrix products and attention, for one image."""
    was_training = network.training
    device = next((weight.device for weight in network.parameters()), None)
    with torch.no_grad(), _unfused(), FlopCounterMode(display=False) as counter:
        network.eval()(torch.zeros(1, spec.in_channels, *spec.image_size, device=device))
    network.train(was_training)
    return counter.get_total_flops() // 2


@contextmanager
def _unfused() -> Iterator[None]:
    """The counter cannot see into fused kernels: ours, or PyTorch's for attention."""
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with portable(), sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)


def images_in(inputs: tuple[object, ...]) -> int:
    """Of a call of a network. A user's learner may pass them otherwise, and then none count."""
    return len(inputs[0]) if inputs and isinstance(inputs[0], Tensor) else 0


@contextmanager
def passes_through(network: nn.Module) -> Iterator[list[int]]:
    """Gathers what each call costs, in forward passes of one image."""
    passes: list[int] = []

    @torch.compiler.disable
    def note(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        passes.append(images_in(inputs) * (WITH_GRADIENTS if torch.is_grad_enabled() else 1))

    with network.register_forward_pre_hook(note):
        yield passes
