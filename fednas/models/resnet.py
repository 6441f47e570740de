"""Residual networks (He et al., 2016) of any width, with the tensor names of torchvision's."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from fednas.models.dense_convolution import DenseConvolution
from fednas.models.pooling import layout_for
from fednas.models.spec import NetworkSpec, make_norm

WIDTHS = (64, 128, 256, 512)  # of ResNet-18's stages
BLOCKS = (1, 2)  # of a stage


class Stage(NamedTuple):
    channels: int
    inner: Sequence[int]  # each block's channels between its two convolutions; 0 is no branch


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    layer = DenseConvolution(inputs, outputs, kernel, stride)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class Block(nn.Module):
    def __init__(
        self, spec: NetworkSpec, inputs: int, inner: int, outputs: int, stride: int
    ) -> None:
        super().__init__()
        self.has_branch = inner > 0
        if inner:
            self.conv1, self.bn1 = (
                convolution(inputs, inner, 3, stride),
                make_norm(spec.norm, inner),
            )
            self.conv2, self.bn2 = convolution(inner, outputs, 3), make_norm(spec.norm, outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(convolution(inputs, outputs, 1, stride))
            self.downsample.append(make_norm(spec.norm, outputs))

    def forward(self, x: Tensor) -> Tensor:
        if not self.has_branch:
            return self.downsample(x).relu() if len(self.downsample) else x
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return (branch + self.downsample(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, spec: NetworkSpec, stages: Sequence[Stage], scale: float = 1) -> None:
        super().__init__()
        self.size = None if scale == 1 else scaled_size(spec, scale)
        channels = stages[0].channels
        self.conv1, pool = stem(spec, channels)
        self.bn1, self.relu = make_norm(spec.norm, channels), nn.ReLU(inplace=True)
        self.maxpool = pool  # `forward` takes the layers in this order
        for number, stage in enumerate(stages, 1):
            blocks = nn.Sequential()
            for inner in stage.inner:
                stride = 2 if number > 1 and not len(blocks) else 1
                blocks.append(Block(spec, channels, inner, stage.channels, stride))
                channels = stage.channels
            self.add_module(f"layer{number}", blocks)
        # Networks that end after different stages must not share a head.
        self.add_module(f"head{len(stages)}", nn.Linear(channels, spec.classes))

    def forward(self, images: Tensor) -> Tensor:
        *body, head = self.children()
        if self.size:
            images = F.interpolate(images, self.size, mode="bilinear")
        x = images.contiguous(memory_format=layout_for(images))
        for layer in body:
            x = layer(x)
        return head(x.mean((2, 3)))


def scaled_size(spec: NetworkSpec, scale: float) -> list[int]:
    return [round(side * scale) for side in spec.image_size]


def stem(spec: NetworkSpec, channels: int) -> tuple[nn.Module, nn.Module]:
    """ImageNet's convolution and pool. Small images keep their size, as is usual for CIFAR."""
    conv = convolution(spec.in_channels, channels, *stem_kernel_and_stride(spec))
    return conv, nn.MaxPool2d(3, 2, padding=1) if spec.imagenet_stem else nn.Identity()


def stem_kernel_and_stride(spec: NetworkSpec) -> tuple[int, int]:
    return (7, 2) if spec.imagenet_stem else (3, 1)


def stages_of(genotype: Mapping[str, Any]) -> list[Stage]:
    """A genotype gives shares of ResNet-18's channels. A stage's width is whole unless given."""
    if not all(0 <= share <= 1 for name, share in genotype.items() if name != "stages"):
        raise ValueError("a share of channels or pixels must lie between 0 and 1")
    return [
        Stage(
            round(width * genotype.get(f"width{number}", 1)),
            [round(width * genotype[f"block{number}.{block}"]) for block in BLOCKS],
        )
        for number, width in enumerate(WIDTHS[: genotype["stages"]], 1)
    ]


def sub_resnet(spec: NetworkSpec, genotype: Mapping[str, Any]) -> nn.Module:
    """Each of its tensors has the leading channels of ResNet-18's."""
    return ResNet(spec, stages_of(genotype), genotype["scale"])


def resnet8(spec: NetworkSpec) -> nn.Module:
    return ResNet(spec, [Stage(channels, [channels]) for channels in (16, 32, 64)])
