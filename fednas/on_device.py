"""Helpers for computing on a device: copies that do not wait, true float32, and thread counts."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor


class _Switch(NamedTuple):
    """One of torch's TF32 settings, which is `owner.attribute`."""

    owner: Any
    attribute: str
    off: str | bool  # the value that turns TF32 off


def with_gpu_index(device: torch.device) -> torch.device:
    """Turn a bare `cuda` into `cuda:0`, and return any other device unchanged.

    To a run, a bare `cuda` means every GPU. Code that works on only one takes the first.
    """
    return torch.device("cuda", 0) if device == torch.device("cuda") else device


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Return `values` as a tensor on `device`.

    The copy to a GPU is asynchronous: a plain one would first wait for all the work queued there.
    """
    tensor = torch.as_tensor(values)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Return the numbers in `values` as a tensor on `device`. Never write to it.

    On a GPU the tensor is cached, so that the numbers are copied there only once.
    """
    # A tensor made while torch.compile traces must not be cached.
    if device.type == "cpu" or torch.compiler.is_compiling():
        return torch.tensor(values, device=device)
    return _cached_constant(values, tuple(map(type, values)), device)


@cache
def _cached_constant(
    values: tuple[Any, ...], types: tuple[type, ...], device: torch.device
) -> Tensor:
    """Copy `values` to `device` as a tensor, once for each set of arguments.

    `types` holds the values' Python types. It keeps (1,) and (1.0,) apart, which are equal as keys.
    """
    with torch.inference_mode(False):
        return torch.tensor(values).to(device)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute convolutions and matrix products in full float32 inside the block.

    By default, NVIDIA's convolutions round float32 inputs to TF32, which has a 10-bit mantissa.
    """
    switches = _tf32_switches()
    previous = tf32_settings()
    try:
        for switch in switches:
            setattr(switch.owner, switch.attribute, switch.off)
        yield
    finally:
        for switch, value in zip(switches, previous, strict=True):
            setattr(switch.owner, switch.attribute, value)


def tf32_settings() -> tuple[Any, ...]:
    """Return torch's current TF32 settings, for convolutions and for matrix products."""
    return tuple(getattr(switch.owner, switch.attribute) for switch in _tf32_switches())


def _tf32_switches() -> list[_Switch]:
    """List where this version of torch keeps TF32's settings for convolutions and products."""
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    if hasattr(cudnn, "conv"):  # from torch 2.9, where the older switch may refuse to be read
        return [_Switch(owner, "fp32_precision", "ieee") for owner in (cudnn.conv, matmul)]
    return [_Switch(owner, "allow_tf32", False) for owner in (cudnn, matmul)]


@cache
def _thread_pools() -> ThreadpoolController:
    """Return the native thread pools that are safe to limit: those that do not use OpenMP.

    OpenBLAS on OpenMP follows torch's thread count. Setting another count for it can hang torch.
    """
    pools = ThreadpoolController()
    paths = [pool["filepath"] for pool in pools.info() if pool.get("threading_layer") != "openmp"]
    return pools.select(filepath=paths)


def one_numpy_thread() -> AbstractContextManager[Any]:
    """Limit NumPy's linear algebra to one thread inside the block.

    Its rounding would otherwise depend on the number of the machine's cores.
    """
    return _thread_pools().limit(limits=1, user_api="blas")


@contextmanager
def thread_count(threads: int) -> Iterator[None]:
    """Let torch use that many CPU threads inside the block."""
    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
