"""A copy of a backbone that computes the same features in fewer steps, and cannot be trained.

A backbone is a pretrained network. Its `exits` method returns its features at one or two depths.
"""

from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from fednas.models.backbone import Backbone

TOLERANCE = 1e-3  # for features whose mean square is 1


@torch.no_grad()
def for_inference(backbone: Backbone, image: Tensor) -> Backbone:
    """Merge LoRA adapters and batch norms into the convolutions before them.

    Args:
        backbone: It is left as it is.
        image: Any input of shape (1, channels, height, width). It shows which layers follow each
            other, and checks the result.

    Returns:
        The quicker copy. Where a convolution's output has a second use beside its norm, merging
        changes the features, and an unchanged copy is returned.
    """
    copy = deepcopy(backbone)
    _merge_adapters(copy)
    for convolution, norm_name in _convolutions_before_norms(copy, image):
        norm: Any = copy.get_submodule(norm_name)
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight,
            convolution.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        # Some of timm's norms also apply the activation.
        copy.set_submodule(norm_name, getattr(norm, "act", nn.Identity()))
    copy.to(memory_format=torch.channels_last)

    pairs = zip(copy.exits(image), backbone.exits(image), strict=True)
    if all(torch.allclose(quick, plain, atol=TOLERANCE) for quick, plain in pairs):
        return copy
    return deepcopy(backbone)


def _merge_adapters(network: nn.Module) -> None:
    """Replace each of peft's LoRA layers by its base layer, with the adapter added to it."""
    layer: Any
    for name, layer in list(network.named_modules()):
        if hasattr(layer, "lora_B"):
            layer.merge()
            network.set_submodule(name, layer.get_base_layer())


def _convolutions_before_norms(backbone: Backbone, image: Tensor) -> list[tuple[nn.Conv2d, str]]:
    """Run the image through, and list each batch norm's name with the convolution that feeds it."""
    pairs: list[tuple[nn.Conv2d, str]] = []
    norm_names = {
        layer: name for name, layer in backbone.named_modules() if isinstance(layer, nn.BatchNorm2d)
    }
    last_convolution: nn.Conv2d | None = None
    last_output: Tensor | None = None

    def note_layer(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        """As a forward hook, remember a convolution, or pair it with the norm that reads it."""
        nonlocal last_convolution, last_output
        if isinstance(layer, nn.Conv2d):
            last_convolution, last_output = layer, output
        elif layer in norm_names and last_convolution is not None and inputs[0] is last_output:
            pairs.append((last_convolution, norm_names[layer]))

    with ExitStack() as hooks:
        for layer in backbone.modules():
            hooks.enter_context(layer.register_forward_hook(note_layer))
        backbone.exits(image)
    return pairs
