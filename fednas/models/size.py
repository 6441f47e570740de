"""How large a network is."""

import torch
from torch import Tensor, nn

from fednas.models.architecture import SearchNetwork
from fednas.models.derived import DerivedNetwork
from fednas.models.levels import forced
from fednas.models.spec import NetworkSpec
from fednas.models.termwise import Termwise


def count_parameters(network: nn.Module) -> int:
    """The weights used to predict, which leaves out α and an auxiliary head."""
    if isinstance(network, SearchNetwork):
        network = network.supernet
    total = sum(parameter.numel() for parameter in network.parameters())
    if isinstance(network, DerivedNetwork) and network.auxiliary is not None:
        total -= count_parameters(network.auxiliary)
    return total


def count_macs(network: nn.Module, spec: NetworkSpec) -> int:
    """The multiply-accumulates of the convolutions and linear layers, for one image."""
    macs = []

    def count(layer: nn.Conv2d | nn.Linear, _: object, output: Tensor) -> None:
        macs.append(output.numel() * layer.weight[0].numel())

    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    was_training = network.training
    with torch.no_grad(), forced(Termwise):  # the level that calls each layer's own module
        network.eval()(torch.zeros(1, spec.in_channels, *spec.image_size))
    network.train(was_training)
    for hook in hooks:
        hook.remove()
    return sum(macs)
