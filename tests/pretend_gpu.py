"""A pretend CUDA driver. It answers as the real one does, and its tensors live on the CPU.

So the real Lightning runs on it, and a run must end with the CPU's own bits.
"""

import os
from pathlib import Path

import torch

ARCHITECTURES = "sm_75 sm_80 sm_86 sm_90 compute_90"
CALLS = "PRETEND_GPU_CALLS"  # names a file that every process appends to


def install(patch, count=1, capability=(8, 0)):
    """`patch` is `setattr`, or pytest's own."""

    def note(call):
        with open(os.environ[CALLS], "a") as file:
            file.write(f"{call}\n")

    def moved(tensor, *arguments, **keywords):
        def here(each):
            return "cpu" if isinstance(each, torch.device | str) and "cuda" in str(each) else each

        return to(tensor, *map(here, arguments), **{k: here(v) for k, v in keywords.items()})

    to, generator = torch.Tensor.to, torch.Generator
    answers = {
        "is_available": True,
        "device_count": count,
        "get_device_capability": capability,
        "get_device_name": "Pretend GPU",
        "get_arch_list": ARCHITECTURES.split(),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "mem_get_info": (2**34, 2**34),
        "memory_reserved": 0,
        "max_memory_reserved": 2**30,
        "is_current_stream_capturing": False,
        "set_rng_state": None,
        "init": None,
    }
    for name, answer in answers.items():
        patch(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    # torch.cuda.set_device stays the real one, which refuses a device without a number.
    patch(torch._C, "_cuda_setDevice", lambda index: note(f"set_device {index}"))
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


def everywhere(monkeypatch, folder, count=1, capability=(8, 0), in_children=""):
    """Installs it here and in every process started from here. Gives the calls made so far."""
    site = Path(folder, "site")
    site.mkdir(exist_ok=True)
    program = f"from {__name__} import install\ninstall(setattr, {count}, {capability})\n"
    (site / "sitecustomize.py").write_text(in_children.replace("DRIVER", program) or program)
    calls = Path(folder, "calls")
    calls.touch()
    monkeypatch.setenv(CALLS, str(calls))
    monkeypatch.setenv("FEDNAS_CACHE", str(Path(folder, "cache")))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(Path(__file__).parents[1])]))
    install(lambda *each: monkeypatch.setattr(*each, raising=False), count, capability)
    return lambda: calls.read_text().splitlines()
