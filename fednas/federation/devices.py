"""Which device to train on."""

import re

import torch

from fednas.errors import FedNASError


def choose_device(wanted: str) -> torch.device:
    """`auto` takes CUDA, then MPS if a trial step works there, then the CPU."""
    if wanted == "auto":
        wanted = "cuda" if torch.cuda.is_available() else "mps" if _mps_works() else "cpu"
    kind, _, number = wanted.partition(":")
    if not re.fullmatch(r"(cpu|cuda|mps)(:0|:[1-9][0-9]*)?", wanted):
        raise FedNASError(f"device={wanted} is unknown. Use auto, cpu, cuda, cuda:N or mps.")
    if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
        raise FedNASError(
            f"device={wanted}, but PyTorch sees {torch.cuda.device_count()} CUDA devices. "
            "Use device=cpu, or check the driver and that torch is a CUDA build."
        )
    if kind == "mps" and not _mps_works():
        raise FedNASError("device=mps, but PyTorch cannot train on MPS here. Use device=cpu.")
    return torch.device(wanted if kind == "cuda" else kind)


def _mps_works() -> bool:
    if not torch.backends.mps.is_available():
        return False
    from fednas.models.architecture import SearchNetwork
    from fednas.models.spec import NetworkSpec

    try:
        network = SearchNetwork(NetworkSpec(1, (8, 8), 2), channels=4, cells=3).to("mps")
        loss = network(torch.randn(2, 1, 8, 8, device="mps")).sum()
        loss.backward()
        return bool(loss.isfinite())
    except (RuntimeError, TypeError):
        return False
