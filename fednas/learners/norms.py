"""Reads the running statistics of a network's batch norm (BN) layers, and measures them afresh."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fednas.data.batches import Batch
from fednas.on_device import without_tf32

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def statistics(network: nn.Module) -> dict[str, Tensor]:
    """Return the buffers of all BN layers, by their names in the network's `state_dict`."""
    buffers: dict[str, Tensor] = {}
    for name, module in network.named_modules():
        if isinstance(module, BATCH_NORMS):
            buffers.update(module.named_buffers(prefix=name))
    return buffers


@torch.no_grad()
@without_tf32()
def measure_norms(network: nn.Module, batches: Iterable[Batch]) -> None:
    """Set each BN layer's running statistics to their mean over the batches, weighted by images.

    Unlike torch's `update_bn`, this runs all other layers in evaluation mode, as they will be
    scored, and a short last batch counts for no more than its images.
    """
    norms = [module for module in network.modules() if isinstance(module, BATCH_NORMS)]
    if not norms:
        return
    usual_momenta = {norm: norm.momentum for norm in norms}
    network.eval()
    images_so_far = 0
    try:
        for images, _ in batches:
            images_so_far += len(images)
            for norm in norms:
                norm.training = True
                norm.momentum = len(images) / images_so_far
            network(images)
    finally:
        for norm, momentum in usual_momenta.items():
            norm.training = False
            norm.momentum = momentum
