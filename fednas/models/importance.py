"""Ordering a trained ResNet's inner channels, so that a narrower block keeps the best of them.

A block's inner channels are those between its two convolutions.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

EPS = 1e-5  # BatchNorm's
NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")


def most_important_first(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Sort each residual block's inner channels by importance, without changing any output.

    A channel's importance is how much it varies, times how strongly the block's output depends on
    it. This needs no images, since each batch norm says how its channels vary.

    Args:
        weights: The `state_dict` of a ResNet of basic blocks, with torchvision's names.
    """
    ordered = dict(weights)
    for block in (name.removesuffix("conv2.weight") for name in weights if "conv2.weight" in name):
        spread = _deviation_after_relu(weights[f"{block}bn1.bias"], weights[f"{block}bn1.weight"])
        gain = weights[f"{block}bn2.weight"] / (weights[f"{block}bn2.running_var"] + EPS).sqrt()
        conv2 = weights[f"{block}conv2.weight"]
        influence = (conv2 * gain[:, None, None, None]).square().sum((0, 2, 3)).sqrt()
        order = (spread * influence).argsort(descending=True, stable=True)
        for name in ("conv1.weight", *(f"bn1.{suffix}" for suffix in NORM_TENSORS)):
            ordered[block + name] = weights[block + name][order]
        ordered[f"{block}conv2.weight"] = conv2[:, order]
    return ordered


def _deviation_after_relu(mean: Tensor, scale: Tensor) -> Tensor:
    """Return the standard deviation of max(0, x), where x is normal with `mean` and |`scale`|."""
    deviation = scale.abs().double().clamp_min(1e-12)
    z = mean.double() / deviation
    cdf = torch.special.ndtr(z)
    density = (-z.square() / 2).exp() / math.sqrt(2 * math.pi)
    first_moment = z * cdf + density
    second_moment = (z.square() + 1) * cdf + z * density
    return deviation * (second_moment - first_moment.square()).clamp_min(0).sqrt()
