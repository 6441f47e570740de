"""What every network is told about its job."""

from dataclasses import dataclass
from typing import Literal

from torch import nn

from fednas.models.norms import BareBatchNorm

Norm = Literal["batch", "group"]
LARGEST_SMALL_IMAGE = 64


@dataclass(frozen=True)
class NetworkSpec:
    in_channels: int
    image_size: tuple[int, int]
    classes: int
    norm: Norm = "batch"
    pretrained: bool = False  # whether it must have the shapes of ImageNet's weights

    @property
    def large_images(self) -> bool:
        """Whether the stem should shrink the image before the body sees it."""
        return max(self.image_size) > LARGEST_SMALL_IMAGE

    @property
    def imagenet_stem(self) -> bool:
        return self.large_images or self.pretrained


def make_norm(norm: Norm, channels: int, affine: bool = True) -> nn.Module:
    if norm == "group":
        return nn.GroupNorm(1, channels, affine=affine)
    return nn.BatchNorm2d(channels) if affine else BareBatchNorm(channels)
