"""Describes a device and its software, and checks that this build of torch can run on it."""

import platform
import re
import warnings
from pathlib import Path

import torch

from fednas.on_device import with_gpu_index

BUILDS = "https://pytorch.org/get-started/locally/"


def single_devices(device: torch.device) -> list[torch.device]:
    """List the single devices that a device stands for. `cuda` without a number is every GPU."""
    if device == torch.device("cuda"):
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [device]


def device_name(device: torch.device) -> str:
    """Return the model name of a GPU, or of this machine's CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(with_gpu_index(device))
    if device.type == "mps":
        return f"Apple GPU, macOS {platform.mac_ver()[0]}"
    cpu_info = Path("/proc/cpuinfo")
    if cpu_info.exists():
        model = re.search(r"model name\s*: (.*)", cpu_info.read_text(encoding="utf-8"))
        if model:
            return model[1]
    return platform.processor() or platform.machine()


def software_versions(device: torch.device) -> str:
    """Return, as one line, the versions of torch and, for a GPU, of CUDA, cuDNN and the driver."""
    parts = [f"torch {torch.__version__}"]
    if device.type == "cuda":
        parts += [f"CUDA {torch.version.cuda}", f"cuDNN {torch.backends.cudnn.version()}"]
        # torch does not tell the driver's version, and only Linux has it in a file.
        file = Path("/proc/driver/nvidia/version")
        if file.exists() and (version := re.search(r"\d+(\.\d+)+", file.read_text("utf-8"))):
            parts.append(f"driver {version[0]}")
    return ", ".join(parts)


def why_unusable(device: torch.device) -> str | None:
    """Return a message on why torch cannot run on a GPU and what to install, or None if it can."""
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
    return _missing_kernels(device) or _cudnn_obstacle()


def _missing_kernels(device: torch.device) -> str | None:
    """Return a message if this torch has no kernels for that GPU's generation, or else None."""
    major, minor = torch.cuda.get_device_capability(device)
    listed = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    targets = [(kind, (int(first), int(second))) for kind, first, second in listed]
    if not targets:  # AMD's builds list none of these
        return None
    for kind, capability in targets:
        # Machine code serves one major version, and `compute` code serves all later GPUs too.
        if capability <= (major, minor) and (kind == "compute" or capability[0] == major):
            return None
    is_too_old = (major, minor) < min(capability for _, capability in targets)
    build = "an older CUDA, such as 12.6" if is_too_old else "the newest CUDA"
    return (
        f"torch {torch.__version__} has no kernels for the {device_name(device)} "
        f"(sm_{major}{minor}). Install torch and torchvision built for {build}, from {BUILDS}."
    )


def _cudnn_obstacle() -> str | None:
    """Return a message if cuDNN does not load, or else None."""
    try:
        torch.backends.cudnn.version()
    except RuntimeError as error:
        return (
            f"cuDNN does not load: {str(error).rstrip('. ')}. Install torch again, from {BUILDS}."
        )
    return None
