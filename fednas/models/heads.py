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
        "closed_form_head, search=evolution and methods that use features need a network that "
        "ends in an nn.Linear with a bias. Use another model."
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


class LinearHead:
    """A network's last layer, seen as logits = weight @ features + bias.

    A method that writes its own classifier into this layer leaves an ordinary network, which is
    scored and exported as any other.
    """

    def __init__(self, network: nn.Module) -> None:
        self._network, self._layers = network, len(classifiers(network))
        _, self.layer = last_linear(network)
        self.classes, self.width = self.layer.weight.flatten(1).shape

    @property
    def weight(self) -> Tensor:
        """The live weights, classes × width, with their gradient."""
        return self.layer.weight.flatten(1) / self._layers

    @torch.no_grad()
    def add(self, weight: Tensor | None = None, bias: Tensor | None = None) -> None:
        """Add `weight @ features + bias` to the network's logits."""
        for live, change in ((self.layer.weight, weight), (self.layer.bias, bias)):
            if live is not None and change is not None:
                live.add_(change.to(live).view_as(live), alpha=self._layers)

    @torch.no_grad()
    def replace(self, weight: Tensor, bias: Tensor) -> None:
        """Make the network's logits `weight @ features + bias`."""
        for name, tensor in head_tensors(self._network, weight, bias).items():
            self._network.get_parameter(name).copy_(tensor)


def freeze_backbone(network: nn.Module) -> None:
    if not (heads := head_of(network)):
        raise FedNASError("freeze_backbone needs a network with a linear head. Use another model.")
    trained = {weight for head in heads.values() for weight in head.parameters()}
    for weight in network.parameters():
        if weight not in trained:
            weight.requires_grad = False
