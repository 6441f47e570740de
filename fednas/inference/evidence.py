"""Where a network looked. A linear head on pooled maps splits its output exactly among places.

This is the class activation map of Zhou et al. (2016).
"""

from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fednas.errors import FedNASError
from fednas.evaluation.unfamiliar import head_inputs
from fednas.models.backbone import Backbone
from fednas.models.heads import classifiers, last_linear
from fednas.models.levels import forced
from fednas.models.levels.termwise import Termwise


class Evidence(NamedTuple):
    # Images × height × width. An image's mean is one logit less the other, without their biases.
    maps: Tensor
    is_whole: bool  # False where a transformer's class token adds a part that has no place


@torch.no_grad()
def evidence_of(
    network: nn.Module, images: Tensor, for_labels: Tensor, against_labels: Tensor
) -> Evidence | None:
    """Map what speaks for one class over another, or give None for another kind of network.

    Args:
        images: As the network takes them.
        for_labels: A class for each image, as is `against_labels`.
    """
    try:
        _, head = last_linear(network)
    except FedNASError:
        return None
    with forced(Termwise):
        if isinstance(network, Backbone) and network.taps:
            parts = _backbone_maps(network, images)
        else:
            parts = _pooled_maps(network, images)
    if not parts or parts[0].shape[2:].numel() == 1 or len(classifiers(network)) > 1:
        return None
    weights = (head.weight[for_labels] - head.weight[against_labels]).flatten(1)
    # A multiple of every grid, so that enlarging a map keeps its mean.
    size = torch.tensor([parts[0].shape[2:], parts[-1].shape[2:]])
    height, width = torch.lcm(*size).tolist()
    total, first = torch.zeros(len(images), height, width), 0
    for maps in parts:
        places = torch.einsum("ic,ichw->ihw", weights[:, first : first + maps.shape[1]], maps)
        total += F.interpolate(places[None], (height, width), mode="nearest-exact")[0]
        first += maps.shape[1]
    return Evidence(total, first == weights.shape[1])


def _backbone_maps(network: Backbone, images: Tensor) -> list[Tensor]:
    """Give the maps of the last two stages, scaled as their means are for the head."""
    stages = network.body.forward_intermediates(
        images, indices=network.taps, intermediates_only=True, **network._options
    )[-2:]
    if isinstance(stages[0], tuple):  # with tokens, which the head takes from the last stage
        stages = [stages[0][0]]
    scales = (maps.mean((2, 3)).square().mean(1).add(1e-20).rsqrt() for maps in stages)
    return [maps * scale[:, None, None, None] for maps, scale in zip(stages, scales, strict=True)]


def _pooled_maps(network: nn.Module, images: Tensor) -> list[Tensor]:
    """Find the maps whose means are what the head takes, among all that the modules meet."""
    width, candidates = last_linear(network)[1].weight.shape[1], list[Tensor]()

    def note(_: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        for maps in (*inputs, output):
            if isinstance(maps, Tensor) and maps.ndim == 4 and maps.shape[1] == width:
                candidates.append(maps)

    with head_inputs(network) as features, ExitStack() as hooks:
        for module in network.modules():
            hooks.enter_context(module.register_forward_hook(note))
        network(images)
    pooled = [x for x in candidates if torch.allclose(x.mean((2, 3)), features[-1], atol=1e-5)]
    return sorted(pooled, key=Tensor.numel)[-1:]
