"""The least time that a search step could take on a device: `python -m benchmarks.floor`.

It counts the calls, bytes and arithmetic of one step with PyTorch's operations, as a GPU takes it.
Each count is divided by the device's measured rate, and the largest quotient is the floor.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.step import DIGITS, PAPER, fast_step, table
from fednas.models.architecture import SearchNetwork
from fednas.models.size import count_macs
from fednas.site.drivers import device_name

COPIED_BYTES = 2**28  # more than any cache holds
REPEATS = 5
# A step's arithmetic, in forward passes: three forward, three back to the inputs, one for w's
# gradient. torch's own counter overstates the last for depthwise convolutions.
PASSES = 7


class Traffic(TorchDispatchMode):
    """Counts the calls that compute, and the bytes of the tensors that they take and give."""

    calls = moved_bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
            self.calls += 1
            # An expanded tensor is larger than its storage.
            self.moved_bytes += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)
        return result


def seconds_of(work: Callable[[], object], device: torch.device, repeats: int = REPEATS) -> float:
    """Time some calls after a warm-up, waiting for the device, and give the mean of one."""
    wait = torch.get_device_module(device).synchronize
    work()
    wait()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - started) / repeats


def rates(device: torch.device) -> tuple[float, float, float]:
    """Measure a device's calls, bytes and float32 operations a second."""
    side = 1024 if device.type == "cpu" else 8192
    number, matrix = torch.zeros(1, device=device), torch.ones(side, side, device=device)
    source, target = torch.ones(2, COPIED_BYTES // 4, device=device)
    return (
        1 / seconds_of(lambda: number.add_(1), device, repeats=10_000),
        2 * COPIED_BYTES / seconds_of(lambda: target.copy_(source), device),
        2 * side**3 / seconds_of(lambda: matrix @ matrix, device),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--tiny", action="store_true", help="the supernet for digits")
    options = parser.parse_args()
    device = torch.device(options.device)
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)

    case = replace(DIGITS if options.tiny else PAPER, batch=32, level=1, device=options.device)
    step = fast_step(case)
    measured = seconds_of(lambda: step(case.batch), device, repeats=2)
    with Traffic() as traffic:
        step(case.batch)
    macs = count_macs(SearchNetwork(case.spec, case.channels, case.cells), case.spec)

    names = "Calls", "Bytes", "Float32 operations"
    counts = traffic.calls, traffic.moved_bytes, 2 * macs * case.batch * PASSES
    rows = [
        [name, f"{count:,}", f"{rate:.3g}", f"{1000 * count / rate:,.1f}"]
        for name, count, rate in zip(names, counts, rates(device), strict=True)
    ]
    rows.append(["The step, measured", "", "", f"{1000 * measured:,.1f}"])
    table(f"{case.label}, on {device_name(device)}", "Measure | A step | A second | ms", rows)


if __name__ == "__main__":
    main()
