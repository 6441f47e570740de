"""Which device to train on, and which GPU each worker gets."""

import logging
import re
from itertools import chain, cycle, islice

import torch

from fednas.errors import FedNASError
from fednas.federation.executors.vetting import fault_of
from fednas.site.compute_mode import is_closed_to_children, is_exclusive
from fednas.site.drivers import each_of

log = logging.getLogger(__name__)


def choose_device(wanted: str) -> torch.device:
    """A GPU must pass its check. If it fails, `auto` takes the CPU, and a named one is refused."""
    device = find_device(wanted)
    fault = next(filter(None, map(fault_of, each_of(device))), None)
    if fault is None:
        return device
    others = " device=cuda:N takes one GPU alone." * (len(each_of(device)) > 1)
    if wanted != "auto":
        raise FedNASError(f"device={wanted} cannot be used. {fault}{others} Or use device=cpu.")
    log.warning("%s%s This run takes the CPU, which is far slower.", fault, others)
    return torch.device("cpu")


def find_device(wanted: str) -> torch.device:
    """`auto` is CUDA, else MPS, else the CPU. The device is there, and has not been checked."""
    # Not `is_available`, which would pass over a GPU with an old driver in silence.
    gpus = torch.cuda.device_count() if wanted.startswith(("auto", "cuda")) else 0
    if wanted == "auto":
        wanted = "cuda" if gpus else "mps" if torch.backends.mps.is_available() else "cpu"
    kind, _, number = wanted.partition(":")
    if not re.fullmatch(r"(cpu|cuda|mps)(:0|:[1-9][0-9]*)?", wanted):
        raise FedNASError(f"device={wanted} is unknown. Use auto, cpu, cuda, cuda:N or mps.")
    if kind == "cuda" and int(number or 0) >= gpus:
        raise FedNASError(
            f"device={wanted}, but PyTorch sees {gpus} CUDA devices. "
            "Use device=cpu, or check the driver and that torch is a CUDA build."
        )
    if kind == "mps" and not torch.backends.mps.is_available():
        raise FedNASError("device=mps, but PyTorch cannot train on MPS here. Use device=cpu.")
    return torch.device(wanted if kind == "cuda" else kind)


def has_exclusive_gpu(device: torch.device) -> bool:
    """Tell whether any GPU that `device` stands for admits only one process."""
    return any(map(is_exclusive, each_of(device)))


def worker_devices(device: torch.device, workers: int) -> list[torch.device]:
    """Deal worker processes out over the GPUs that `device` stands for, in turn.

    Args:
        device: The run's device. A bare `cuda` means every GPU.
        workers: How many workers are wanted.

    Returns:
        A device for each worker that can start. A GPU in exclusive mode gets one worker, or none
        if this process holds it, so the list may be shorter than `workers`, or empty.
    """
    usable = [gpu for gpu in each_of(device) if not is_closed_to_children(gpu)]
    shared = [gpu for gpu in usable if not is_exclusive(gpu)]
    devices = list(islice(chain(usable, cycle(shared)), workers))
    if not devices:
        log.warning("This process holds %s, which is in exclusive mode. Clients run here.", device)
    elif len(devices) < workers:
        log.info("A GPU in exclusive mode admits one process. Starting %d worker(s).", len(devices))
    return devices
