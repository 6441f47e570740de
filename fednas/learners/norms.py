"""BN's running statistics, measured again for the weights as they now are."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fednas.data.batches import Batch
from fednas.on_device import without_tf32

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def statistics(network: nn.Module) -> dict[str, Tensor]:
    """BN's buffers, by their names in the network."""
    norms = (
        (name, each) for name, each in network.named_modules() if isinstance(each, BATCH_NORMS)
    )
    return {own: buffer for name, each in norms for own, buffer in each.named_buffers(name)}


@torch.no_grad()
@without_tf32()
def measure_norms(network: nn.Module, batches: Iterable[Batch]) -> None:
    """Set each BN's statistics to their mean over the batches, weighted by images.

    Unlike torch's `update_bn`, this runs all other layers as they will be scored (no dropped paths
    and no sampled candidates), and a short last batch counts for no more than its images.
    """
    momenta = {each: each.momentum for each in network.modules() if isinstance(each, BATCH_NORMS)}
    if not momenta:
        return
    network.eval()
    seen = 0
    try:
        for images, _ in batches:
            seen += len(images)
            for norm in momenta:
                norm.training, norm.momentum = True, len(images) / seen
            network(images)
    finally:
        for norm, momentum in momenta.items():
            norm.training, norm.momentum = False, momentum
