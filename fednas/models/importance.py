"""Orders a trained ResNet's inner channels, so that a narrower block keeps the best of them."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

EPS = 1e-5  # BatchNorm's
NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")


def most_important_first(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The same function. It needs no images, since each BN says how its channels vary."""
    ordered = dict(weights)
    for block in (name.removesuffix("conv2.weight") for name in weights if "conv2.weight" in name):
        spread = _deviation_after_relu(weights[f"{block}bn1.bias"], weights[f"{block}bn1.weight"])
        gain = weights[f"{block}bn2.weight"] / (weights[f"{block}bn2.running_var"] + EPS).sqrt()
        reader = weights[f"{block}conv2.weight"]
        reach = (reader * gain[:, None, None, None]).square().sum((0, 2, 3)).sqrt()
        order = (spread * reach).argsort(descending=True, stable=True)
        for name in ("conv1.weight", *(f"bn1.{each}" for each in NORM_TENSORS)):
            ordered[block + name] = weights[block + name][order]
        ordered[f"{block}conv2.weight"] = reader[:, order]
    return ordered


def _deviation_after_relu(mean: Tensor, scale: Tensor) -> Tensor:
    """Of max(0, x), for a normal x."""
    deviation = scale.abs().double().clamp_min(1e-12)
    z = mean.double() / deviation
    above, density = torch.special.ndtr(z), (-z.square() / 2).exp() / math.sqrt(2 * math.pi)
    first, second = z * above + density, (z.square() + 1) * above + z * density
    return deviation * (second - first.square()).clamp_min(0).sqrt()
