"""`fednas check`: test and time a device. What it prints belongs in a bug report."""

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
    parser = ArgumentParser("fednas check", description=DESCRIPTION)
    parser.add_argument("--device", default="auto", help="cpu, cuda[:N] or mps; or device=NAME")
    parser.add_argument("--brief", action="store_true", help="only what a run checks first")
    dashed = [f"--{each}" if each.startswith("device=") else each for each in arguments]
    options = parser.parse_args(dashed)

    # Imported here, so that --help need not wait for torch.
    from fednas.federation.executors.devices import find_device
    from fednas.on_device import thread_count
    from fednas.site.drivers import each_of

    devices = each_of(find_device(options.device))
    packages = ", ".join(f"{name} {version(name)}" for name in ("lightning", "numba", "numpy"))
    console.print(f"FedNAS   {fednas.__version__}, Python {platform.python_version()}, {packages}")
    console.print(f"System   {platform.platform()}")
    if not faulthandler.is_enabled():
        faulthandler.enable(2)  # a kernel that aborts then says where
    with thread_count(1):
        faults = [f"{each}: {fault}" for each in devices if (fault := _check(each, options.brief))]
    if faults:
        raise FedNASError("The check failed. Do not train on " + "\nor on ".join(faults))
    console.print("The check passed.")
    return 0


def _check(device: "torch.device", brief: bool) -> str | None:
    from fednas.check.speed import search_speed
    from fednas.federation.executors import vetting
    from fednas.site import drivers

    if obstacle := drivers.obstacle(device):
        return obstacle
    console.print(f"Device   {device}: {drivers.device_name(device)}, {drivers.software(device)}")
    with activity(lambda: f"Checking {device}"):
        mismatches, errors = _show_cases(device, brief)
        if device.type != "cpu" and (mismatches or not errors):
            vetting.remember(device, mismatches[0] if mismatches else None)
        if mismatches or errors:
            return f"{(mismatches + errors)[0].rstrip('.')}."
        console.print(f"Speed    {search_speed(device)}")
    return None


def _show_cases(device: "torch.device", brief: bool) -> tuple[list[str], list[str]]:
    """Gives the wrong answers, and the cases that gave none."""
    from fednas.check.cases import CASES
    from fednas.check.compare import QUANTITIES, TOLERANCE, compare

    def show(name: str, cells: Sequence[str], verdict: str = "") -> None:
        row = "".join(f"{cell:>{COLUMN_WIDTH}}" for cell in cells)
        console.print(f"{name:{NAME_WIDTH}}{row}  {verdict}".rstrip())

    console.print(f"\nRelative errors against float64 on the CPU. Up to {TOLERANCE:g} is rounding.")
    show("", QUANTITIES)
    mismatches: list[str] = []
    errors = []
    for case in (each for each in CASES if each.brief or not brief):
        try:
            found = compare(case, device)
        except (FedNASError, RuntimeError) as error:
            errors.append(f"{case.name} did not run")
            show(case.name, [], f"ERROR: {error}")
            continue
        sizes = {name: f"{error:.0e}" for name, error in found.errors.items()}
        cells = [sizes.get(name, "-") for name in QUANTITIES]
        show(case.name, cells, "WRONG" if found.fault else "ok")
        mismatches += filter(None, [found.fault])
    console.print()
    return mismatches, errors
