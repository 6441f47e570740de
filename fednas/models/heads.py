"""Finding and changing a network's head, the part that turns features into class logits.

The rest is the body, or backbone. A head may have several layers, of which the last is the
classifier. A closed-form head is a classifier that is solved by ridge regression, not trained.
"""

import torch
from torch import Tensor, nn

from fednas.errors import FedNASError


def head_of(network: nn.Module) -> dict[str, nn.Module]:
    """Return the modules of the network's head, by name.

    These are its `head_names`, if it has that attribute. Otherwise the head is the last module
    that is named `head`, or else the last linear layer.
    """
    modules = dict(network.named_modules())
    candidates = [name for name in modules if name.rpartition(".")[2] == "head"]
    if not candidates:
        candidates = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
    return {name: modules[name] for name in getattr(network, "head_names", candidates[-1:])}


def classifiers(network: nn.Module) -> dict[str, nn.Linear | nn.Conv2d]:
    """Return the layers that output a logit for each class, by name.

    Most networks have one. Distilled networks have two, and average them.
    """
    last_layers: dict[str, nn.Linear | nn.Conv2d] = {}
    for name, head in head_of(network).items():
        kinds = (nn.Linear, nn.Conv2d) if hasattr(network, "head_names") else (nn.Linear,)
        layers = [pair for pair in head.named_modules(prefix=name) if isinstance(pair[1], kinds)]
        last_layers |= dict(layers[-1:])
    return last_layers


def last_linear(network: nn.Module) -> tuple[str, nn.Linear | nn.Conv2d]:
    """Return the name and the layer of the first classifier with a bias, or raise if none has."""
    for name, layer in classifiers(network).items():
        if layer.bias is not None:
            return name, layer
    raise FedNASError(
        "closed_form_head, search=evolution and methods that use features need a network that "
        "ends in an nn.Linear with a bias. Use another model."
    )


def head_tensors(network: nn.Module, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    """Return the `state_dict` entries that make the network output `weight @ features + bias`.

    Args:
        weight: Classes × features.
        bias: One number for each class.
    """
    layers = classifiers(network)
    name, layer = last_linear(network)
    # A network averages its classifiers, so one of them takes a multiple and any other is zero.
    zeros = {
        tensor_name: torch.zeros_like(tensor)
        for prefix, classifier in layers.items()
        for tensor_name, tensor in classifier.named_parameters(prefix)
    }
    weight = weight.reshape(layer.weight.shape)
    return zeros | {f"{name}.weight": len(layers) * weight, f"{name}.bias": len(layers) * bias}


class LinearHead:
    """A network's last layer, seen as logits = weight @ features + bias.

    A method that writes its own classifier into this layer leaves an ordinary network, which is
    scored and exported as any other.
    """

    def __init__(self, network: nn.Module) -> None:
        """Find the network's last layer, its number of `classes` and its input `width`."""
        self._network = network
        self._classifier_count = len(classifiers(network))  # whose outputs the network averages
        _, self.layer = last_linear(network)
        self.classes, self.width = self.layer.weight.flatten(1).shape

    @property
    def weight(self) -> Tensor:
        """The live weights, classes × width, with their gradient."""
        return self.layer.weight.flatten(1) / self._classifier_count

    @torch.no_grad()
    def add(self, weight: Tensor | None = None, bias: Tensor | None = None) -> None:
        """Add `weight @ features + bias` to the network's logits."""
        for live, change in ((self.layer.weight, weight), (self.layer.bias, bias)):
            if live is not None and change is not None:
                live.add_(change.to(live).view_as(live), alpha=self._classifier_count)

    @torch.no_grad()
    def replace(self, weight: Tensor, bias: Tensor) -> None:
        """Make the network's logits `weight @ features + bias`."""
        for name, tensor in head_tensors(self._network, weight, bias).items():
            self._network.get_parameter(name).copy_(tensor)


def freeze_backbone(network: nn.Module) -> None:
    """Turn off the gradients of every parameter outside the network's head."""
    heads = head_of(network)
    if not heads:
        raise FedNASError("freeze_backbone needs a network with a linear head. Use another model.")
    trained = {weight for head in heads.values() for weight in head.parameters()}
    for weight in network.parameters():
        if weight not in trained:
            weight.requires_grad = False
