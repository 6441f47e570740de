"""Low-rank adapters: a weight W becomes W + BA (LoRA, Hu et al., 2022).

A keeps its initial value, which is the same at every client. So averaging the clients' B also
averages their products BA (FFA-LoRA, Sun et al., 2024). A network's head is its classifier.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fednas.errors import FedNASError
from fednas.models.dense_convolution import DenseConvolution
from fednas.models.heads import head_of
from fednas.seeding import stream

RANK = 8
# The parts that peft puts into the tensor names of W, A and B.
BASE = ".base_layer."
A = ".lora_A.default."
B = ".lora_B.default."


def add_adapters(network: nn.Module) -> None:
    """Add an adapter to each suitable layer outside the network's head, in place.

    Outside the head, only the B matrices then train. The head trains if it did before.
    """
    import peft  # takes seconds

    # A DenseConvolution is only a quicker Conv2d, and peft would call its constructor wrongly.
    for module in network.modules():
        if isinstance(module, DenseConvolution):
            object.__setattr__(module, "__class__", nn.Conv2d)
    head_modules: set[nn.Module] = set()
    trained_in_head: set[nn.Parameter] = set()
    for head in head_of(network).values():
        head_modules.update(head.modules())
        trained_in_head.update(weight for weight in head.parameters() if weight.requires_grad)
    layer_names = [
        name
        for name, layer in network.named_modules()
        if layer not in head_modules and _can_take_adapter(name, layer)
    ]
    if not layer_names:
        raise FedNASError("tuning=lora finds no layer to adapt in this network. Use tuning=full.")
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=layer_names)
    peft.inject_adapter_in_model(config, network)
    for name, weight in network.named_parameters():
        weight.requires_grad = B in name or weight in trained_in_head
        if A in name:
            _draw_a(weight, name.partition(A)[0])


@torch.no_grad()
def _draw_a(weight: Tensor, layer_name: str) -> None:
    """Fill `weight`, an adapter's A, with random values that depend only on its layer's name.

    The distribution is peft's. torch's generator is not used, as its state depends on timm's
    version.
    """
    bound = weight[0].numel() ** -0.5
    values = stream(0, "lora", layer_name).uniform(-bound, bound, tuple(weight.shape))
    weight.copy_(torch.from_numpy(values))


def merge_adapters(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Turn the `state_dict` of a network with adapters into that of an equivalent plain one.

    Each adapted weight becomes W + BA, under the name that it has without adapters.
    """
    plain = {}
    for name in tensors:
        if A in name or B in name:
            continue
        tensor = tensors[name]
        a_name = name.replace(BASE, A)
        b_name = name.replace(BASE, B)
        if name.endswith(f"{BASE}weight") and a_name in tensors and b_name in tensors:
            product = tensors[b_name].flatten(1) @ tensors[a_name].flatten(1)
            tensor = tensor + product.view(tensor.shape)
        plain[name.replace(BASE, ".")] = tensor
    return plain


def _can_take_adapter(name: str, layer: nn.Module) -> bool:
    """Tell whether the layer of that name is a plain linear or ungrouped convolutional one."""
    if ".se." in name:  # squeeze-excitation only weighs channels
        return False
    if type(layer) is nn.Conv2d:  # its subclasses may pad, or change their weights
        return (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    return type(layer) is nn.Linear
