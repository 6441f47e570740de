"""Networks of a fixed architecture, for the baselines that do not search.

A `NetworkSpec` gives the images' shape, the number of classes, and batch or group norm.
"""

import math
from typing import Annotated, Literal

from pydantic import Field
from torch import nn

from fednas.models.dense_convolution import with_quick_convolutions
from fednas.models.pooling import AdaptiveAveragePool
from fednas.models.resnet import stem
from fednas.models.spec import NetworkSpec, make_norm
from fednas.options import Count

CNN_LARGEST_MAP = 8  # the longest side of the maps that reach `cnn`'s hidden layer
STEM_CHANNELS = 64


def cnn(
    spec: NetworkSpec,
    filters: Annotated[Count, Field(le=256)] = 32,
    kernel: Literal[3, 5] = 5,
    hidden: Annotated[Count, Field(le=2048)] = 512,
    norms: bool = False,
) -> nn.Module:
    """Build two convolutions and a hidden layer, by default as McMahan et al. (2017) have them.

    Args:
        spec: The images' shape, the number of classes and the kind of norm.
        filters: The first convolution's output channels. The second has twice as many.
        kernel: The side of both convolutions' windows.
        hidden: The hidden layer's units.
        norms: Whether a norm follows each convolution.
    """
    layers: list[nn.Module] = []
    for inputs, outputs in ((spec.in_channels, filters), (filters, 2 * filters)):
        layers.append(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2))
        if norms:
            layers.append(make_norm(spec.norm, outputs))
        layers += [nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)]
    pooled = [math.ceil(side / 4) for side in spec.image_size]
    # Without a cap, the hidden layer of a 224 px image would hold 100 million weights.
    height, width = (min(side, CNN_LARGEST_MAP) for side in pooled)
    return nn.Sequential(
        *layers,
        nn.Identity() if [height, width] == pooled else AdaptiveAveragePool((height, width)),
        nn.Flatten(),
        nn.Linear(2 * filters * height * width, hidden),
        nn.ReLU(),
        nn.Linear(hidden, spec.classes),
    )


def resnet18(spec: NetworkSpec) -> nn.Module:
    """Build torchvision's ResNet-18 with random weights, and a stem that suits the image size."""
    from torchvision import models  # takes over a second to import

    network = models.resnet18(num_classes=spec.classes)
    network.conv1, network.maxpool = stem(spec, STEM_CHANNELS)
    return with_norm(with_quick_convolutions(network), spec)


def densenet201(spec: NetworkSpec) -> nn.Module:
    """Build torchvision's DenseNet-201 with random weights, and a stem that suits the images."""
    from torchvision import models

    network = models.densenet201(num_classes=spec.classes)
    network.features.conv0, network.features.pool0 = stem(spec, STEM_CHANNELS)
    for module in network.modules():
        if isinstance(module, nn.AvgPool2d):
            module.ceil_mode = True  # a side of one pixel must survive a transition
            module.count_include_pad = False  # or older ONNX Runtimes count the overhang
    return with_norm(network, spec)


def with_norm(network: nn.Module, spec: NetworkSpec) -> nn.Module:
    """Replace each plain BatchNorm2d in `network` by a new norm of the spec's kind, in place."""
    for name, module in list(network.named_modules()):
        if type(module) is nn.BatchNorm2d:  # a subclass may do more, such as a ReLU
            network.set_submodule(name, make_norm(spec.norm, module.num_features))
    return network
