"""What a device is, and whether this build of torch can drive it at all."""

import platform
import re
import warnings
from pathlib import Path

import torch

from fednas.on_device import numbered

BUILDS = "https://pytorch.org/get-started/locally/"


def each_of(device: torch.device) -> list[torch.device]:
    """`cuda` without a number means every GPU."""
    if device == torch.device("cuda"):
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [device]


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(numbered(device))
    if device.type == "mps":
        return f"Apple GPU, macOS {platform.mac_ver()[0]}"
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"model name\s*: (.*)", info.read_text(encoding="utf-8"))
    return named[1] if named else platform.processor() or platform.machine()


def software(device: torch.device) -> str:
    """What decides the kernels that run there."""
    parts = [f"torch {torch.__version__}"]
    if device.type == "cuda":
        parts += [f"CUDA {torch.version.cuda}", f"cuDNN {torch.backends.cudnn.version()}"]
        # torch does not tell the driver's version, and only Linux has it in a file.
        file = Path("/proc/driver/nvidia/version")
        if file.exists() and (version := re.search(r"\d+(\.\d+)+", file.read_text("utf-8"))):
            parts.append(f"driver {version[0]}")
    return ", ".join(parts)


def obstacle(device: torch.device) -> str | None:
    """Why torch cannot run on a GPU that it counts, and what to install."""
    if device.type != "cuda":
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's own account of the same
            torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).partition(". ")[0].rstrip(".")
        return (
            f"CUDA does not start: {cause}. This torch needs an NVIDIA driver for CUDA "
            f"{torch.version.cuda}. Install that, or a torch and torchvision built for the CUDA "
            f"version that nvidia-smi shows, from {BUILDS}."
        )
    major, minor = torch.cuda.get_device_capability(device)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    kernels = [(kind, (int(first), int(second))) for kind, first, second in built]
    # Machine code serves one major version, and `compute` code serves all later GPUs too.
    fits = (at <= (major, minor) and (kind == "compute" or at[0] == major) for kind, at in kernels)
    if not kernels or any(fits):  # AMD's builds list none of these
        return _cudnn_obstacle()
    too_old = (major, minor) < min(at for _, at in kernels)
    build = "an older CUDA, such as 12.6" if too_old else "the newest CUDA"
    return (
        f"torch {torch.__version__} has no kernels for the {device_name(device)} "
        f"(sm_{major}{minor}). Install torch and torchvision built for {build}, from {BUILDS}."
    )


def _cudnn_obstacle() -> str | None:
    try:
        torch.backends.cudnn.version()
    except RuntimeError as error:
        return (
            f"cuDNN does not load: {str(error).rstrip('. ')}. Install torch again, from {BUILDS}."
        )
    return None
