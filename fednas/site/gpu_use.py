"""How a worker uses a GPU's memory and cuDNN's tuning, and how many workers a GPU holds."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fednas.models.size import images_in
from fednas.on_device import numbered
from fednas.site.drivers import each_of

IMAGES_SHARE = 1 / 32  # of a GPU's memory, for each of its workers
CONTEXT_BYTES = 800 * 2**20  # what CUDA and cuDNN take in a process, beside its tensors


def room_for_images(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    return int(IMAGES_SHARE * torch.cuda.mem_get_info(device)[1])


def workers_that_fit(device: torch.device, margin: float) -> int:
    """Over all its GPUs, if each needs what this process has. Gives that memory back first."""
    first = numbered(device)
    needs = margin * torch.cuda.max_memory_reserved(first) + CONTEXT_BYTES
    torch.cuda.empty_cache()
    # Asking another GPU would take memory there. If it has less, its workers back off.
    return max(1, int(torch.cuda.mem_get_info(first)[0] / needs)) * len(each_of(device))


@contextmanager
def tuning_cudnn(network: nn.Module, batch_size: int) -> Iterator[None]:
    """cuDNN times its kernels for each new shape. That pays for full batches, which come again."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark

    @torch.compiler.disable
    def choose(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        cudnn.benchmark = before or (images_in(inputs) == batch_size and not cudnn.deterministic)

    try:
        with network.register_forward_pre_hook(choose):
            yield
    finally:
        cudnn.benchmark = before
