"""Maps where in an image a network found the evidence for its prediction.

A linear head on spatially averaged feature maps splits its output exactly among the maps' places.
This is the class activation map of Zhou et al. (2016). A `Backbone` is a pretrained network whose
head takes the averaged maps of its last two stages.
"""

from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fednas.errors import FedNASError
from fednas.evaluation.unfamiliar import capture_features
from fednas.models.backbone import Backbone
from fednas.models.heads import classifiers, last_linear
from fednas.models.levels import forced
from fednas.models.levels.termwise import Termwise


class Evidence(NamedTuple):
    """For each image, how much each place speaks for one class over another."""

    # Images × height × width. An image's mean is one logit less the other, without their biases.
    maps: Tensor
    is_whole: bool  # False where a transformer's class token adds a part that has no place


@torch.no_grad()
def map_evidence(
    network: nn.Module, images: Tensor, for_labels: Tensor, against_labels: Tensor
) -> Evidence | None:
    """Map what speaks for one class over another, or return None for another kind of network.

    Args:
        images: Images × channels × height × width, normalised as the network takes them.
        for_labels: For each image, the class whose evidence counts as positive.
        against_labels: For each image, the class whose evidence counts as negative.
    """
    try:
        _, head = last_linear(network)
    except FedNASError:
        return None
    with forced(Termwise):  # plain modules in place of fused kernels, so that hooks see the maps
        if isinstance(network, Backbone) and network.taps:
            stages = _backbone_maps(network, images)
        else:
            stages = _find_pooled_maps(network, images)
    if not stages or stages[0].shape[2:].numel() == 1 or len(classifiers(network)) > 1:
        return None

    weights = (head.weight[for_labels] - head.weight[against_labels]).flatten(1)
    # A multiple of every grid, so that enlarging a map keeps its mean.
    grids = torch.tensor([stages[0].shape[2:], stages[-1].shape[2:]])
    height, width = torch.lcm(*grids).tolist()
    total = torch.zeros(len(images), height, width)
    channels_done = 0
    for maps in stages:
        stage_weights = weights[:, channels_done : channels_done + maps.shape[1]]
        evidence = torch.einsum("ic,ichw->ihw", stage_weights, maps)
        total += F.interpolate(evidence[None], (height, width), mode="nearest-exact")[0]
        channels_done += maps.shape[1]
    return Evidence(total, is_whole=channels_done == weights.shape[1])


def _backbone_maps(network: Backbone, images: Tensor) -> list[Tensor]:
    """Return the feature maps of the last two stages, scaled as their means are for the head."""
    stages = network.body.forward_intermediates(
        images, indices=network.taps, intermediates_only=True, **network._options
    )[-2:]
    if isinstance(stages[0], tuple):  # with tokens, which the head takes from the last stage
        stages = [stages[0][0]]
    scales = (maps.mean((2, 3)).square().mean(1).add(1e-20).rsqrt() for maps in stages)
    return [maps * scale[:, None, None, None] for maps, scale in zip(stages, scales, strict=True)]


def _find_pooled_maps(network: nn.Module, images: Tensor) -> list[Tensor]:
    """Run the network, and find the feature maps whose spatial means its last layer takes in.

    Returns:
        A list with the largest such tensor that any module takes or returns, or an empty one.
    """
    _, head = last_linear(network)
    width = head.weight.shape[1]
    candidates: list[Tensor] = []

    def collect(_: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        """As a forward hook, keep any maps with as many channels as the last layer takes."""
        for maps in (*inputs, output):
            if isinstance(maps, Tensor) and maps.ndim == 4 and maps.shape[1] == width:
                candidates.append(maps)

    with capture_features(network) as features, ExitStack() as hooks:
        for module in network.modules():
            hooks.enter_context(module.register_forward_hook(collect))
        network(images)
    matching = [
        maps for maps in candidates if torch.allclose(maps.mean((2, 3)), features[-1], atol=1e-5)
    ]
    return sorted(matching, key=Tensor.numel)[-1:]
