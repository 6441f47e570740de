"""Where a network's body ends and its classifier begins."""

import torch
from torch import Tensor, nn

from fednas.errors import FedNASError


def head_of(network: nn.Module) -> dict[str, nn.Module]:
    """By name: the network's `head_names`, or the module named `head`, or the last linear one."""
    modules = dict(network.named_modules())
    named = [name for name in modules if name.rpartition(".")[2] == "head"]
    linear = [name for name, each in modules.items() if isinstance(each, nn.Linear)]
    return {name: modules[name] for name in getattr(network, "head_names", (named or linear)[-1:])}


def classifiers(network: nn.Module) -> dict[str, nn.Linear | nn.Conv2d]:
    """The layers that give a number for each class. Distilled networks average two."""
    found: dict[str, nn.Linear | nn.Conv2d] = {}
    for name, head in head_of(network).items():
        kinds = (nn.Linear, nn.Conv2d) if hasattr(network, "head_names") else (nn.Linear,)
        layers = [pair for pair in head.named_modules(prefix=name) if isinstance(pair[1], kinds)]
        found |= dict(layers[-1:])
    return found


def last_linear(network: nn.Module) -> tuple[str, nn.Linear | nn.Conv2d]:
    """The classifier that a closed-form head goes into, with its name."""
    for name, layer in classifiers(network).items():
        if layer.bias is not None:
            return name, layer
    raise FedNASError(
        "closed_form_head and search=evolution need a network that ends in an nn.Linear with a "
        "bias. Use another model."
    )


def head_tensors(network: nn.Module, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    """What makes the network's output `weight @ features + bias`, by the names of its tensors."""
    layers, (name, layer) = classifiers(network), last_linear(network)
    silent = {
        own: torch.zeros_like(tensor)
        for prefix, each in layers.items()
        for own, tensor in each.named_parameters(prefix)
    }
    weight = weight.reshape(layer.weight.shape)
    return silent | {f"{name}.weight": len(layers) * weight, f"{name}.bias": len(layers) * bias}


def freeze_backbone(network: nn.Module) -> None:
    if not (heads := head_of(network)):
        raise FedNASError("freeze_backbone needs a network with a linear head. Use another model.")
    trained = {weight for head in heads.values() for weight in head.parameters()}
    for weight in network.parameters():
        if weight not in trained:
            weight.requires_grad = False
