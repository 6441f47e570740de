"""Counting a network's parameters, and how much it computes."""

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

WITH_GRADIENTS = 3  # the cost of a forward and a backward pass, in forward passes


def count_parameters(network: nn.Module) -> int:
    """Count the weights used to predict, leaving out a search's α and any auxiliary head."""
    if isinstance(network, SearchNetwork):
        network = network.supernet
    total = sum(parameter.numel() for parameter in network.parameters())
    if isinstance(network, DerivedNetwork) and network.auxiliary is not None:
        total -= count_parameters(network.auxiliary)
    return total


def count_macs(network: nn.Module, spec: NetworkSpec) -> int:
    """Count the multiply-accumulates of convolutions, matrix products and attention, per image.

    Args:
        spec: Gives the image's channels and size.
    """
    was_training = network.training
    device = next((weight.device for weight in network.parameters()), None)
    with torch.no_grad(), _unfused(), FlopCounterMode(display=False) as counter:
        network.eval()(torch.zeros(1, spec.in_channels, *spec.image_size, device=device))
    network.train(was_training)
    return counter.get_total_flops() // 2


@contextmanager
def _unfused() -> Iterator[None]:
    """Turn off fused kernels inside the block: ours, and PyTorch's for attention.

    The FLOP counter cannot see into them.
    """
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with portable(), sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)


def images_in(inputs: tuple[object, ...]) -> int:
    """Count the images in one call of a network, given the call's positional arguments.

    If the first argument is not a tensor, as a user's training code may have it, the count is 0.
    """
    return len(inputs[0]) if inputs and isinstance(inputs[0], Tensor) else 0


@contextmanager
def passes_through(network: nn.Module) -> Iterator[list[int]]:
    """Record the cost of each call of the network inside the block.

    Yields:
        A list that gains a number with each call: its cost, in forward passes of one image.
    """
    passes: list[int] = []

    @torch.compiler.disable
    def record_call(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """As a forward pre-hook, append the cost of the call with these `inputs`."""
        passes_per_image = WITH_GRADIENTS if torch.is_grad_enabled() else 1
        passes.append(images_in(inputs) * passes_per_image)

    with network.register_forward_pre_hook(record_call):
        yield passes
