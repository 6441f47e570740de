"""Residual networks (He et al., 2016) of any width, with the tensor names of torchvision's.

A `NetworkSpec` gives the images' shape, the number of classes and the kind of norm. A genotype
describes a part of ResNet-18: `stages` is how many stages it keeps and `scale` resizes the images.
`widthS` and `blockS.B` are the shares of channels kept in stage S, and inside its block B.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from fednas.models.dense_convolution import DenseConvolution
from fednas.models.pooling import layout_for
from fednas.models.spec import NetworkSpec, make_norm

WIDTHS = (64, 128, 256, 512)  # of ResNet-18's stages
BLOCKS = (1, 2)  # the numbers of a stage's blocks


class StageWidths(NamedTuple):
    """The channel counts of one stage of a ResNet."""

    channels: int  # that each of its blocks outputs
    inner: Sequence[int]  # each block's channels between its two convolutions; 0 is no branch


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    """Build a He-initialised convolution without bias, from `inputs` to `outputs` channels."""
    layer = DenseConvolution(inputs, outputs, kernel, stride)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class ResidualBlock(nn.Module):
    """ResNet's basic block: a branch of two 3×3 convolutions, added to a shortcut."""

    def __init__(
        self, spec: NetworkSpec, inputs: int, inner: int, outputs: int, stride: int
    ) -> None:
        """Build the branch and, if `stride` is 2, a 1×1 convolution on the shortcut.

        Args:
            inputs: The input's channels.
            inner: The channels between the two convolutions. With 0, there is only the shortcut.
            outputs: The output's channels.
        """
        super().__init__()
        self.has_branch = inner > 0
        if inner:
            self.conv1 = convolution(inputs, inner, 3, stride)
            self.bn1 = make_norm(spec.norm, inner)
            self.conv2 = convolution(inner, outputs, 3)
            self.bn2 = make_norm(spec.norm, outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(convolution(inputs, outputs, 1, stride))
            self.downsample.append(make_norm(spec.norm, outputs))

    def forward(self, x: Tensor) -> Tensor:
        """Add the branch, if there is one, to the shortcut, and apply a ReLU."""
        if not self.has_branch:
            return self.downsample(x).relu() if len(self.downsample) else x
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return (branch + self.downsample(x)).relu_()


class ResNet(nn.Module):
    """An image classifier made of a stem, stages of basic blocks, and a linear head."""

    def __init__(self, spec: NetworkSpec, stages: Sequence[StageWidths], scale: float = 1) -> None:
        """Build the layers. Each stage after the first halves the size of the maps.

        Args:
            stages: Each stage's channel counts.
            scale: The factor by which the images' sides are resized first.
        """
        super().__init__()
        self.size = None if scale == 1 else scaled_size(spec, scale)
        channels = stages[0].channels
        self.conv1, pool = stem(spec, channels)
        self.bn1 = make_norm(spec.norm, channels)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = pool  # `forward` takes the layers in this order
        for number, stage in enumerate(stages, 1):
            blocks = nn.Sequential()
            for inner in stage.inner:
                stride = 2 if number > 1 and not len(blocks) else 1
                blocks.append(ResidualBlock(spec, channels, inner, stage.channels, stride))
                channels = stage.channels
            self.add_module(f"layer{number}", blocks)
        # Networks that end after different stages must not share a head.
        self.add_module(f"head{len(stages)}", nn.Linear(channels, spec.classes))

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits for a batch of images."""
        *body, head = self.children()
        if self.size:
            images = F.interpolate(images, self.size, mode="bilinear")
        x = images.contiguous(memory_format=layout_for(images))
        for layer in body:
            x = layer(x)
        return head(x.mean((2, 3)))


def scaled_size(spec: NetworkSpec, scale: float) -> list[int]:
    """Return the images' [height, width] in pixels after resizing by the factor `scale`."""
    return [round(side * scale) for side in spec.image_size]


def stem(spec: NetworkSpec, channels: int) -> tuple[nn.Module, nn.Module]:
    """Build a ResNet's first convolution, which outputs `channels` channels, and its pool.

    ImageNet's stem shrinks the images. Small ones keep their size instead, as is usual for CIFAR.
    """
    conv = convolution(spec.in_channels, channels, *stem_kernel_and_stride(spec))
    pool = nn.MaxPool2d(3, 2, padding=1) if spec.imagenet_stem else nn.Identity()
    return conv, pool


def stem_kernel_and_stride(spec: NetworkSpec) -> tuple[int, int]:
    """Return the window side and the stride of a ResNet's first convolution."""
    return (7, 2) if spec.imagenet_stem else (3, 1)


def stages_of(genotype: Mapping[str, Any]) -> list[StageWidths]:
    """Turn a genotype's shares into each stage's channel counts. A missing width counts as 1."""
    if not all(0 <= share <= 1 for name, share in genotype.items() if name != "stages"):
        raise ValueError("a share of channels or pixels must lie between 0 and 1")
    return [
        StageWidths(
            round(width * genotype.get(f"width{number}", 1)),
            [round(width * genotype[f"block{number}.{block}"]) for block in BLOCKS],
        )
        for number, width in enumerate(WIDTHS[: genotype["stages"]], 1)
    ]


def sub_resnet(spec: NetworkSpec, genotype: Mapping[str, Any]) -> nn.Module:
    """Build the part of ResNet-18 that a genotype describes.

    Each of its tensors corresponds to the first channels of ResNet-18's, so they can share weights.
    """
    return ResNet(spec, stages_of(genotype), genotype["scale"])


def resnet8(spec: NetworkSpec) -> nn.Module:
    """Build ResNet-8, which has one block in each of three stages, of 16, 32 and 64 channels."""
    return ResNet(spec, [StageWidths(channels, [channels]) for channels in (16, 32, 64)])
