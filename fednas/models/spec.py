"""What every network is told about its task. A network's stem is its first layers."""

from dataclasses import dataclass
from typing import Literal

from torch import nn

from fednas.models.norms import BareBatchNorm

Norm = Literal["batch", "group"]
LARGEST_SMALL_IMAGE = 64  # pixels on the longer side


@dataclass(frozen=True)
class NetworkSpec:
    """The shape of a network's images, its number of classes, and its kind of norm."""

    in_channels: int
    image_size: tuple[int, int]  # height and width
    classes: int
    norm: Norm = "batch"
    pretrained: bool = False  # whether it must have the shapes of ImageNet's weights

    @property
    def large_images(self) -> bool:
        """Whether the stem should shrink the image before the body sees it."""
        return max(self.image_size) > LARGEST_SMALL_IMAGE

    @property
    def imagenet_stem(self) -> bool:
        """Whether a ResNet starts with ImageNet's 7×7 convolution and max pool."""
        return self.large_images or self.pretrained


def make_norm(norm: Norm, channels: int, affine: bool = True) -> nn.Module:
    """Build a norm layer for maps with that many channels.

    Args:
        norm: "batch", or "group" for a group norm with all channels in one group.
        affine: Whether it has a learned scale and shift.
    """
    if norm == "group":
        return nn.GroupNorm(1, channels, affine=affine)
    return nn.BatchNorm2d(channels) if affine else BareBatchNorm(channels)
