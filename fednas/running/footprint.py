"""The least memory that a stage needs, found on the `meta` device, where tensors take none."""

from contextlib import suppress

import torch
from torch import Tensor, nn

from fednas.console import size
from fednas.errors import OUT_OF_MEMORY, FedNASError
from fednas.federation.executors import resources
from fednas.federation.federated import Federated
from fednas.models.skeleton import Cell
from fednas.models.spec import NetworkSpec
from fednas.on_device import numbered
from fednas.seeding import seeded_torch, stream

FLOAT_BYTES = 4
# In copies of the weights. A client has them, their gradients and a port's copy.
ON_CLIENT = 3
# The server has a learner and its port, the global tensors, an update, and two sums in float64.
ON_SERVER = 8
FUSED_SHARE = 0.2  # of level 1's activations: less than level 2 was ever measured to keep


def refuse_oversized(stage: Federated, device: torch.device) -> None:
    """A network that cannot be sized in this way passes. Its first step will tell."""
    blueprint, parameters, activations = stage.blueprints[0], 0, 0.0
    # A search takes its batches from half of a client's images.
    images = min(blueprint.training.batch_size, max(client.train for client in stage.members) // 2)
    with suppress(Exception), seeded_torch(stream(0, "footprint")):
        with torch.device("meta"):
            network = blueprint.new_network()
        parameters = sum(weight.numel() for weight in network.parameters())
        activations = _activation_bytes(network, blueprint.spec, images)
        if device.type == "cpu" and any(isinstance(each, Cell) for each in network.modules()):
            activations *= FUSED_SHARE
    weights = FLOAT_BYTES * parameters
    client, server = ON_CLIENT * weights + activations, ON_SERVER * weights
    # The two peaks come at different times.
    needs = [("memory", max(server, client * (device.type != "cuda")), resources.free_memory())]
    if device.type == "cuda":
        needs.append(("GPU memory", client, _free_on(numbered(device))))
    for kind, needed, free in needs:
        if needed > free:
            raise FedNASError(
                f"This run will not fit. Its {stage.name} phase has {parameters:,} parameters, and "
                f"needs at least {size(needed)} of {kind}; {size(free)} is free. {OUT_OF_MEMORY}"
            )


def _free_on(gpu: torch.device) -> int:
    return torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu)


def _activation_bytes(network: nn.Module, spec: NetworkSpec, images: int) -> int:
    """What a forward pass keeps for its backward pass."""
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        whole = tensor if tensor._base is None else tensor._base
        if not isinstance(whole, nn.Parameter):
            kept[id(whole)] = whole
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        network(torch.empty(max(2, images), spec.in_channels, *spec.image_size, device="meta"))
    return sum(tensor.nbytes for tensor in kept.values())
