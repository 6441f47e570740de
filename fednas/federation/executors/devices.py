"""Chooses the device to train on, and the GPU that each worker process gets.

A bare `cuda` stands for every GPU, and `single_devices` lists them. A GPU in exclusive mode admits
only one process.
"""

import logging
import re
from itertools import chain, cycle, islice

import torch

from fednas.errors import FedNASError
from fednas.federation.executors.vetting import fault_of
from fednas.site.compute_mode import is_closed_to_children, is_exclusive
from fednas.site.drivers import single_devices

log = logging.getLogger(__name__)


def choose_device(setting: str) -> torch.device:
    """Return the device to train on, after checking that each of its GPUs computes correctly.

    Args:
        setting: The value of `device=`: auto, cpu, cuda, cuda:N or mps. If a GPU fails its check,
            `auto` falls back on the CPU with a warning, and any other value is refused.
    """
    device = find_device(setting)
    problem = next(filter(None, map(fault_of, single_devices(device))), None)
    if problem is None:
        return device
    if len(single_devices(device)) > 1:
        problem += " device=cuda:N takes one GPU alone."
    if setting != "auto":
        raise FedNASError(f"device={setting} cannot be used. {problem} Or use device=cpu.")
    log.warning("%s This run takes the CPU, which is far slower.", problem)
    return torch.device("cpu")


def find_device(setting: str) -> torch.device:
    """Return the device that `device=` names, if it exists. Its results are not checked here.

    Args:
        setting: auto, cpu, cuda, cuda:N or mps. `auto` is CUDA, else MPS, else the CPU.
    """
    # Not `is_available`, which would silently ignore a GPU with an old driver.
    gpus = torch.cuda.device_count() if setting.startswith(("auto", "cuda")) else 0
    if setting == "auto":
        if gpus:
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    if not re.fullmatch(r"(cpu|cuda|mps)(:0|:[1-9][0-9]*)?", setting):
        raise FedNASError(f"device={setting} is unknown. Use auto, cpu, cuda, cuda:N or mps.")
    kind, _, number = setting.partition(":")
    if kind == "cuda" and int(number or 0) >= gpus:
        raise FedNASError(
            f"device={setting}, but PyTorch sees {gpus} CUDA devices. "
            "Use device=cpu, or check the driver and that torch is a CUDA build."
        )
    if kind == "mps" and not torch.backends.mps.is_available():
        raise FedNASError("device=mps, but PyTorch cannot train on MPS here. Use device=cpu.")
    return torch.device(setting if kind == "cuda" else kind)


def has_exclusive_gpu(device: torch.device) -> bool:
    """Tell whether any GPU that `device` stands for admits only one process."""
    return any(map(is_exclusive, single_devices(device)))


def worker_devices(device: torch.device, workers: int) -> list[torch.device]:
    """Deal worker processes out over the GPUs that `device` stands for, in turn.

    Args:
        device: The run's device. A bare `cuda` means every GPU.
        workers: How many workers are wanted.

    Returns:
        A device for each worker that can start. A GPU in exclusive mode gets one worker, or none
        if this process holds it, so the list may be shorter than `workers`, or empty.
    """
    usable = [gpu for gpu in single_devices(device) if not is_closed_to_children(gpu)]
    shared = [gpu for gpu in usable if not is_exclusive(gpu)]
    devices = list(islice(chain(usable, cycle(shared)), workers))
    if not devices:
        log.warning("This process holds %s, which is in exclusive mode. Clients run here.", device)
    elif len(devices) < workers:
        log.info("A GPU in exclusive mode admits one process. Starting %d worker(s).", len(devices))
    return devices
