"""Getting values to a device without making it wait, and computing there in true float32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor


def numbered(device: torch.device) -> torch.device:
    """To a run, a bare `cuda` means every GPU. Whatever works on one takes the first."""
    return torch.device("cuda", 0) if device == torch.device("cuda") else device


def sent(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A plain copy to a GPU would first wait for all the work that is queued there."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Those numbers as a tensor, which is sent to a device only once. Never write to it."""
    if device.type == "cpu" or torch.compiler.is_compiling():  # a tracer's tensor must not be kept
        return torch.tensor(values, device=device)
    return _kept(values, tuple(map(type, values)), device)


@cache
def _kept(values: tuple[Any, ...], types: tuple[type, ...], device: torch.device) -> Tensor:
    """`types` keeps (1,) and (1.0,) apart, which are equal as keys."""
    with torch.inference_mode(False):
        return torch.tensor(values).to(device)


@contextmanager
def without_tf32() -> Iterator[None]:
    """By default, NVIDIA's convolutions round float32 inputs to 10 bits."""
    switches, before = _tf32_switches(), tf32_settings()
    try:
        for owner, name, off in switches:
            setattr(owner, name, off)
        yield
    finally:
        for (owner, name, _), value in zip(switches, before, strict=True):
            setattr(owner, name, value)


def tf32_settings() -> tuple[Any, ...]:
    """For convolutions, and for matrix products."""
    return tuple(getattr(owner, name) for owner, name, _ in _tf32_switches())


def _tf32_switches() -> list[tuple[Any, str, Any]]:
    """Each switch's owner, its name, and the value that turns TF32 off."""
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    if hasattr(cudnn, "conv"):  # from torch 2.9, where the older switch may refuse to be read
        return [(each, "fp32_precision", "ieee") for each in (cudnn.conv, matmul)]
    return [(each, "allow_tf32", False) for each in (cudnn, matmul)]


@cache
def _thread_pools() -> ThreadpoolController:
    """OpenBLAS on OpenMP follows torch's threads. Given a count of its own, it can hang torch."""
    pools = ThreadpoolController()
    own = [each["filepath"] for each in pools.info() if each.get("threading_layer") != "openmp"]
    return pools.select(filepath=own)


def one_numpy_thread() -> AbstractContextManager[Any]:
    """Its linear algebra would otherwise round by the number of a machine's cores."""
    return _thread_pools().limit(limits=1, user_api="blas")


@contextmanager
def thread_count(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
