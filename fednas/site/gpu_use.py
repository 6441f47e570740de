"""How a worker uses a GPU's memory and cuDNN's autotuning, and how many workers a GPU holds.

A worker is a process that trains and scores clients, one at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fednas.models.size import images_in
from fednas.on_device import with_gpu_index
from fednas.site.drivers import single_devices

IMAGES_SHARE = 1 / 32  # of a GPU's memory, in which each of its workers may cache images
CONTEXT_BYTES = 800 * 2**20  # what CUDA and cuDNN take in a process, beside its tensors


def room_for_images(device: torch.device) -> int:
    """Return the bytes of images that one worker may cache on that device. It is 0 off a GPU."""
    if device.type != "cuda":
        return 0
    _, total_bytes = torch.cuda.mem_get_info(device)
    return int(IMAGES_SHARE * total_bytes)


def workers_that_fit(device: torch.device, margin: float) -> int:
    """Count the workers that fit into the free memory of the device's GPUs, together.

    It first frees the memory that torch has cached in this process.

    Args:
        device: One GPU, or `cuda` for all of them.
        margin: Each worker is taken to need this many times the peak memory of this process.
    """
    first_gpu = with_gpu_index(device)
    worker_bytes = margin * torch.cuda.max_memory_reserved(first_gpu) + CONTEXT_BYTES
    torch.cuda.empty_cache()
    # Asking another GPU would take memory there. If it has less, its workers back off.
    free_bytes, _ = torch.cuda.mem_get_info(first_gpu)
    return max(1, int(free_bytes / worker_bytes)) * len(single_devices(device))


@contextmanager
def tuning_cudnn(network: nn.Module, batch_size: int) -> Iterator[None]:
    """Within the block, let cuDNN autotune only when the network gets `batch_size` images.

    cuDNN times its kernels for each new shape. That pays for full batches, which come again.
    """
    cudnn = torch.backends.cudnn
    was_on = cudnn.benchmark

    @torch.compiler.disable
    def set_autotuning(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """Turn autotuning on before a forward pass on a full batch, and off before any other."""
        is_full_batch = images_in(inputs) == batch_size
        cudnn.benchmark = was_on or (is_full_batch and not cudnn.deterministic)

    try:
        with network.register_forward_pre_hook(set_autotuning):
            yield
    finally:
        cudnn.benchmark = was_on
