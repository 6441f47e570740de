"""Refuse a training phase that cannot fit in memory, before any of that memory is taken.

A real training step that is too large might get this process killed. So the network is built and
run on PyTorch's `meta` device, where tensors have shapes but no storage.

A `Federated` stage is one phase of federated training, and a `Blueprint` describes a client's
network and how it is trained.
"""

from contextlib import suppress

import torch

from fednas.console import size
from fednas.errors import OUT_OF_MEMORY, FedNASError
from fednas.federation.executors import resources
from fednas.federation.federated import Federated
from fednas.models.skeleton import Cell
from fednas.on_device import with_gpu_index
from fednas.seeding import seeded_torch, stream
from fednas.site.blueprint import Blueprint

BYTES_PER_WEIGHT = 4
# Copies of the weights. A client also has their gradients, and the server two sums in float64.
COPIES_ON_CLIENT = 3
COPIES_ON_SERVER = 8
# On a CPU, DARTS cells run on fused kernels, which store fewer activations than plain PyTorch.
# This share is lower than any that was measured, so that no run that would fit is refused.
FUSED_ACTIVATION_SHARE = 0.2


def refuse_oversized(stage: Federated, device: torch.device) -> None:
    """Raise a FedNASError if a lower bound on the stage's memory exceeds the free memory.

    Args:
        stage: The training phase. Its first client's network stands for all.
        device: The device that clients train on.
    """
    blueprint = stage.blueprints[0]
    # A search takes its batches from half of a client's images.
    largest_half = max(client.train for client in stage.members) // 2
    batch_size = max(2, min(blueprint.training.batch_size, largest_half))
    parameters, activation_bytes = _measure_network(blueprint, batch_size, device)
    client_bytes = BYTES_PER_WEIGHT * COPIES_ON_CLIENT * parameters + activation_bytes
    server_bytes = BYTES_PER_WEIGHT * COPIES_ON_SERVER * parameters

    def require(kind: str, needed_bytes: float, free_bytes: int) -> None:
        if needed_bytes > free_bytes:
            raise FedNASError(
                f"This run will not fit. Its {stage.name} phase has {parameters:,} parameters, and "
                f"needs at least {size(needed_bytes)} of {kind}; {size(free_bytes)} is free. "
                f"{OUT_OF_MEMORY}"
            )

    if device.type == "cuda":
        require("memory", server_bytes, resources.free_memory())
        gpu = with_gpu_index(device)
        free_on_gpu = torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu)
        require("GPU memory", client_bytes, free_on_gpu)
    else:
        require("memory", max(server_bytes, client_bytes), resources.free_memory())


def _measure_network(
    blueprint: Blueprint, batch_size: int, device: torch.device
) -> tuple[int, float]:
    """Count a network's parameters, and the bytes that one batch saves for the backward pass.

    Whatever cannot be run on the `meta` device counts as 0, and is left for real steps to find.
    """
    parameters = 0
    activation_share = 1.0
    saved: dict[int, torch.Tensor] = {}

    def record(tensor: torch.Tensor) -> torch.Tensor:
        base = tensor if tensor._base is None else tensor._base  # views share their base's memory
        saved[id(base)] = base
        return tensor

    with suppress(Exception), seeded_torch(stream(0)):
        with torch.device("meta"):
            network = blueprint.new_network()
        parameters = sum(weight.numel() for weight in network.parameters())
        if device.type == "cpu" and any(isinstance(module, Cell) for module in network.modules()):
            activation_share = FUSED_ACTIVATION_SHARE
        shape = batch_size, blueprint.spec.in_channels, *blueprint.spec.image_size
        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            network(torch.empty(shape, device="meta"))
    activations = (x for x in saved.values() if not isinstance(x, torch.nn.Parameter))
    return parameters, activation_share * sum(x.nbytes for x in activations)
