"""Ask NVIDIA's driver whether a GPU admits only one process, and whether this process holds it.

Some clusters set their GPUs to EXCLUSIVE_PROCESS mode. The first process that allocates memory on
one, or only asks for its free memory, then holds it until that process ends. torch does not tell
the mode, so these calls go to the driver's library. None of them takes the GPU.
"""

import ctypes
import sys
from typing import Any

import torch

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
# CU_DEVICE_ATTRIBUTE_COMPUTE_MODE and CU_COMPUTEMODE_EXCLUSIVE_PROCESS in cuda.h.
COMPUTE_MODE = 20
EXCLUSIVE_PROCESS = 3


def is_exclusive(device: torch.device) -> bool:
    """Tell whether a device is a GPU in EXCLUSIVE_PROCESS mode. A bare `cuda` means the first."""
    if device.type != "cuda":
        return False
    try:
        driver, handle = _open_driver(device)
    except OSError:  # torch calls AMD's GPUs `cuda` too
        return False
    mode = ctypes.c_int()
    driver.cuDeviceGetAttribute(ctypes.pointer(mode), COMPUTE_MODE, handle)
    return mode.value == EXCLUSIVE_PROCESS


def is_closed_to_children(device: torch.device) -> bool:
    """Tell whether this process holds an exclusive GPU, which no other can then use."""
    if not is_exclusive(device):
        return False
    driver, handle = _open_driver(device)
    flags = ctypes.c_uint()
    active = ctypes.c_int()
    driver.cuDevicePrimaryCtxGetState(handle, ctypes.pointer(flags), ctypes.pointer(active))
    return bool(active.value)


def _open_driver(device: torch.device) -> tuple[Any, ctypes.c_int]:
    """Load the driver's library, and return it with its handle for that GPU.

    The driver numbers GPUs as torch does.
    """
    driver = ctypes.cdll.LoadLibrary(LIBRARY)
    handle = ctypes.c_int()
    driver.cuInit(0)
    driver.cuDeviceGet(ctypes.pointer(handle), device.index or 0)
    return driver, handle
