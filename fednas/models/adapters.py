"""Low-rank adapters: a weight W becomes W + BA (LoRA, Hu et al., 2022).

A stays at its start, which is the same at every site. So the mean of clients' B gives the mean of
their products (FFA-LoRA, Sun et al., 2024).
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fednas.errors import FedNASError
from fednas.models.dense_convolution import DenseConvolution
from fednas.models.heads import head_of
from fednas.seeding import stream

RANK = 8
BASE, A, B = ".base_layer.", ".lora_A.default.", ".lora_B.default."  # in peft's names


def add_adapters(network: nn.Module) -> None:
    """Of the body, only B then trains. The head stays as it is."""
    import peft  # takes seconds

    for each in network.modules():
        if isinstance(each, DenseConvolution):  # only quicker, and peft would call its constructor
            object.__setattr__(each, "__class__", nn.Conv2d)
    head = {x for each in head_of(network).values() for x in each.modules()}
    trained = {x for each in head for x in each.parameters() if x.requires_grad}
    layers = [x for x, each in network.named_modules() if each not in head and _takes_one(x, each)]
    if not layers:
        raise FedNASError("tuning=lora finds no layer to adapt in this network. Use tuning=full.")
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=layers)
    peft.inject_adapter_in_model(config, network)
    for name, weight in network.named_parameters():
        weight.requires_grad = B in name or weight in trained
        if A in name:
            _draw_a(weight, name.partition(A)[0])


@torch.no_grad()
def _draw_a(weight: Tensor, layer_name: str) -> None:
    """As peft draws it, but not from torch's generator, whose state depends on timm's version."""
    bound = weight[0].numel() ** -0.5
    values = stream(0, "lora", layer_name).uniform(-bound, bound, tuple(weight.shape))
    weight.copy_(torch.from_numpy(values))


def merged(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of the plain network that computes the same."""
    plain = {}
    for name in (each for each in tensors if A not in each and B not in each):
        tensor = tensors[name]
        if name.endswith(f"{BASE}weight") and all(name.replace(BASE, x) in tensors for x in (A, B)):
            a, b = (tensors[name.replace(BASE, each)].flatten(1) for each in (A, B))
            tensor = tensor + (b @ a).view(tensor.shape)
        plain[name.replace(BASE, ".")] = tensor
    return plain


def _takes_one(name: str, layer: nn.Module) -> bool:
    if ".se." in name:  # squeeze-excitation only weighs channels
        return False
    if type(layer) is nn.Conv2d:  # its subclasses may pad, or change their weights
        return (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    return type(layer) is nn.Linear
