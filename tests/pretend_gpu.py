"""A pretend CUDA driver. It answers as the real one does, and its tensors live on the CPU.

So the real Lightning runs on it, and a run must end with the CPU's own bits.
"""

import ctypes
import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch

ARCHITECTURES = "sm_75 sm_80 sm_86 sm_90 compute_90"
CALLS = "PRETEND_GPU_CALLS"  # names a file that every process appends to
BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"


def holders(index):
    """The living processes that have taken that GPU, the first one first."""
    lines = Path(f"{os.environ[CALLS]}-contexts").read_text().splitlines()
    takers = (int(process) for gpu, process in map(str.split, lines) if int(gpu) == index)
    return list(filter(psutil.pid_exists, dict.fromkeys(takers)))


def _libcuda(exclusive):
    """The calls of cuda.h that FedNAS makes, with that header's numbers."""

    def get(handle, ordinal):
        handle.contents.value = ordinal

    def get_attribute(value, attribute, handle):
        value.contents.value = 3 if attribute == 20 and handle.value in exclusive else 0

    def get_state(handle, flags, active):
        active.contents.value = os.getpid() in holders(handle.value)

    return SimpleNamespace(
        cuInit=lambda flags: None,
        cuDeviceGet=get,
        cuDeviceGetAttribute=get_attribute,
        cuDevicePrimaryCtxGetState=get_state,
    )


def install(patch, count=1, capability=(8, 0), exclusive=()):
    """`patch` is `setattr`, or pytest's own. The GPUs numbered in `exclusive` admit one process."""
    taken = set()

    def take(index):
        """What creating a context does: the first call that needs the GPU's memory makes one."""
        if index in exclusive and index not in taken:
            with open(f"{os.environ[CALLS]}-contexts", "a") as file:
                file.write(f"{index} {os.getpid()}\n")
            if holders(index)[0] != os.getpid():
                raise RuntimeError(BUSY)
            taken.add(index)

    def set_device(index):
        take(index)
        note(f"set_device {index}")

    def mem_get_info(device):
        take(device.index)
        return 2**34, 2**34

    def note(call):
        with open(os.environ[CALLS], "a") as file:
            file.write(f"{call}\n")

    def moved(tensor, *arguments, **keywords):
        def here(each):
            if isinstance(each, torch.device | str) and "cuda" in str(each):
                take(torch.device(each).index or 0)
                return "cpu"
            return each

        return to(tensor, *map(here, arguments), **{k: here(v) for k, v in keywords.items()})

    to, generator = torch.Tensor.to, torch.Generator
    answers = {
        "is_available": True,
        "device_count": count,
        "get_device_capability": capability,
        "get_device_name": "Pretend GPU",
        "get_arch_list": ARCHITECTURES.split(),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "memory_reserved": 0,
        "max_memory_reserved": 2**30,
        "is_current_stream_capturing": False,
        "set_rng_state": None,
        "init": None,
    }
    for name, answer in answers.items():
        patch(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    # torch.cuda.set_device stays the real one, which refuses a device without a number.
    patch(torch._C, "_cuda_setDevice", set_device)
    patch(torch.cuda, "mem_get_info", mem_get_info)
    load = ctypes.cdll.LoadLibrary
    libcuda = _libcuda(exclusive)
    patch(ctypes.cdll, "LoadLibrary", lambda name: libcuda if "libcuda.so" in name else load(name))
    patch(torch._C, "_cuda_clearCublasWorkspaces", lambda: note("empty_cache"))
    patch(torch.cuda, "empty_cache", lambda: note("empty_cache"))
    patch(torch.backends.cudnn, "version", lambda: 90000)
    patch(torch.optim.Optimizer, "_accelerator_graph_capture_health_check", lambda _: None)
    patch(torch.Tensor, "to", moved)
    patch(torch.Tensor, "pin_memory", lambda tensor: tensor)

    class Generator(generator):
        def __new__(cls, device="cpu"):
            return generator()

    patch(torch, "Generator", Generator)


def everywhere(monkeypatch, folder, count=1, capability=(8, 0), in_children="", exclusive=()):
    """Installs it here and in every process started from here. Gives the calls made so far."""
    site = Path(folder, "site")
    site.mkdir(exist_ok=True)
    machine = count, capability, exclusive
    program = f"from {__name__} import install\ninstall(setattr, *{machine})\n"
    (site / "sitecustomize.py").write_text(in_children.replace("DRIVER", program) or program)
    calls = Path(folder, "calls")
    calls.touch()
    Path(f"{calls}-contexts").touch()
    monkeypatch.setenv(CALLS, str(calls))
    monkeypatch.setenv("FEDNAS_CACHE", str(Path(folder, "cache")))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(Path(__file__).parents[1])]))
    install(lambda *each: monkeypatch.setattr(*each, raising=False), *machine)
    return lambda: calls.read_text().splitlines()
