"""`fednas check` tests and times a device, such as a GPU. What it prints belongs in a bug report.

A case is one training step of some learner, search and network. Each is computed on the device, and
compared with the same step in float64 on the CPU.
"""

import faulthandler
import platform
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING

import fednas
from fednas.console import console
from fednas.errors import FedNASError
from fednas.heartbeat import activity

if TYPE_CHECKING:
    import torch

DESCRIPTION = (
    "Take a step of every learner, search and network on a device, and compare it with float64 on "
    "the CPU. The exit code is 1 if they differ."
)
NAME_WIDTH, COLUMN_WIDTH = 32, 15


def main(arguments: Sequence[str]) -> int:
    """Run `fednas check` with the command line's remaining arguments, and return the exit code."""
    parser = ArgumentParser("fednas check", description=DESCRIPTION)
    parser.add_argument("--device", default="auto", help="cpu, cuda[:N] or mps; or device=NAME")
    parser.add_argument(
        "--brief", action="store_true", help="only the few cases that a run checks as it starts"
    )
    dashed = [f"--{word}" if word.startswith("device=") else word for word in arguments]
    options = parser.parse_args(dashed)

    # Imported here, so that --help need not wait for torch.
    from fednas.federation.executors.devices import find_device
    from fednas.on_device import thread_count
    from fednas.site.drivers import single_devices

    devices = single_devices(find_device(options.device))
    packages = ", ".join(f"{name} {version(name)}" for name in ("lightning", "numba", "numpy"))
    console.print(f"FedNAS   {fednas.__version__}, Python {platform.python_version()}, {packages}")
    console.print(f"System   {platform.platform()}")
    if not faulthandler.is_enabled():
        faulthandler.enable(2)  # a kernel that aborts then says where, on standard error
    problems = []
    with thread_count(1):
        for device in devices:
            if problem := _check_device(device, options.brief):
                problems.append(f"{device}: {problem}")
    if problems:
        raise FedNASError("The check failed. Do not train on " + "\nor on ".join(problems))
    console.print("The check passed.")
    return 0


def _check_device(device: "torch.device", brief: bool) -> str | None:
    """Test and time one device, and return its first problem as a sentence, or None if it passed.

    Args:
        brief: Whether to run only the few cases that every run checks as it starts.
    """
    from fednas.check.speed import search_speed
    from fednas.federation.executors import vetting
    from fednas.site import drivers

    if obstacle := drivers.why_unusable(device):
        return obstacle
    console.print(
        f"Device   {device}: {drivers.device_name(device)}, {drivers.software_versions(device)}"
    )
    with activity(lambda: f"Checking {device}"):
        mismatches, crashes = _run_cases(device, brief)
        # Store the verdict for later runs. A crash may be passing, so it is no verdict by itself.
        if device.type != "cpu" and (mismatches or not crashes):
            vetting.remember(device, mismatches[0] if mismatches else None)
        if problems := mismatches + crashes:
            return f"{problems[0].rstrip('.')}."
        console.print(f"Speed    {search_speed(device)}")
    return None


def _run_cases(device: "torch.device", brief: bool) -> tuple[list[str], list[str]]:
    """Run the cases on a device, and print a row with each one's errors.

    Args:
        brief: Whether to run only the few cases that every run checks as it starts.

    Returns:
        A sentence for each case with a wrong result, and one for each case that raised an error.
    """
    from fednas.check.cases import CASES
    from fednas.check.compare import QUANTITIES, TOLERANCE, compare

    console.print(f"\nRelative errors against float64 on the CPU. Up to {TOLERANCE:g} is rounding.")
    _print_row("", QUANTITIES)
    mismatches, crashes = [], []
    for case in CASES:
        if brief and not case.brief:
            continue
        try:
            comparison = compare(case, device)
        except (FedNASError, RuntimeError) as error:
            crashes.append(f"{case.name} did not run")
            _print_row(case.name, [], f"ERROR: {error}")
            continue
        errors = comparison.errors
        cells = [f"{errors[name]:.0e}" if name in errors else "-" for name in QUANTITIES]
        _print_row(case.name, cells, "WRONG" if comparison.fault else "ok")
        if comparison.fault:
            mismatches.append(comparison.fault)
    console.print()
    return mismatches, crashes


def _print_row(name: str, cells: Sequence[str], verdict: str = "") -> None:
    """Print one line of the table: a case's name, its errors in columns, and its verdict."""
    row = "".join(f"{cell:>{COLUMN_WIDTH}}" for cell in cells)
    console.print(f"{name:{NAME_WIDTH}}{row}  {verdict}".rstrip())
