"""Checks that a GPU computes correctly before its first run, and caches the verdict.

The check (`fednas.check.brief`) compares a few training steps with the CPU's. A bad kernel can
abort the process, so the check runs in a child process.
"""

import hashlib
import json
import logging
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

import torch

from fednas.atomic import write_bytes
from fednas.data.files.cache import cache_file
from fednas.errors import FedNASError
from fednas.heartbeat import activity
from fednas.site import drivers
from fednas.site.compute_mode import is_closed_to_children

FORMAT = 1  # of a cached verdict
TIMEOUT_SECONDS = 900
VERDICT = "fednas verdict: "  # starts the line on which the child prints its result, as JSON
PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; from fednas.check.brief import main; main(sys.argv[1])"
)
# A change to these parts of the package makes every device take the check again.
CHECKED_CODE = ("check", "data", "learners", "models", "on_device.py", "tensors.py")

log = logging.getLogger(__name__)


def fault_of(device: torch.device) -> str | None:
    """Return a message that says why a single device must not be trained on, or None if it may.

    A device without a cached verdict takes the check now.
    """
    if device.type == "cpu":
        return None
    if obstacle := drivers.why_unusable(device):
        return obstacle
    try:
        problem = json.loads(_verdict_file(device).read_bytes())["fault"]
    except (OSError, ValueError, KeyError, TypeError):
        problem, is_lasting = _brief_check(device)
        if is_lasting:
            remember(device, problem)
    if not problem:
        return None
    return (
        f"The {drivers.device_name(device)} failed its check with "
        f"{drivers.software_versions(device)}: {problem}. "
        f"`fednas check device={device}` tries it again, and prints what a bug report "
        "needs. Another version of torch may fix it."
    )


def remember(device: torch.device, problem: str | None) -> None:
    """Cache the verdict on a device: a description of its problem, or None if it has passed."""
    verdict = {"format": FORMAT, "fault": problem}
    with suppress(FedNASError):  # with a read-only cache, each run takes the check
        write_bytes(_verdict_file(device), json.dumps(verdict).encode())


def _verdict_file(device: torch.device) -> Path:
    """Return the cache file for this model of device, with its software and today's code."""
    package = Path(__file__).parents[2]
    paths = []
    for name in CHECKED_CODE:
        paths += [package / name, *(package / name).rglob("*.py")]
    code = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths) if path.is_file()))
    key = FORMAT, drivers.device_name(device), drivers.software_versions(device), code.hexdigest()
    return cache_file("device", key, ".json")


def _brief_check(device: torch.device) -> tuple[str | None, bool]:
    """Run the check on a device, in a child process if the device admits one.

    Returns:
        The problem, or None if it passed; and whether another try would end the same way, so that
        the verdict may be cached. A full or busy GPU may be free later.
    """
    log.info("Checking that %s computes correctly. The result is remembered.", device)
    if is_closed_to_children(device):  # as in a notebook that has used the GPU
        return _check_here(device)
    command = [sys.executable, "-c", PROGRAM, str(device), *sys.path]
    try:
        with activity(lambda: f"Checking {device}"):
            process = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=TIMEOUT_SECONDS,
            )
    except subprocess.TimeoutExpired:
        return f"it gave no answer in {TIMEOUT_SECONDS // 60} minutes", False
    if VERDICT in process.stdout:
        _, _, verdict = process.stdout.rpartition(VERDICT)
        return json.loads(verdict.splitlines()[0]), True
    error_lines = process.stderr.strip().splitlines()
    last_line = error_lines[-1].rstrip(".") if error_lines else ""
    crashed = -process.returncode in (signal.SIGABRT, signal.SIGSEGV)
    return f"it ended with code {process.returncode} ({last_line or 'and no message'})", crashed


def _check_here(device: torch.device) -> tuple[str | None, bool]:
    """Run the check in this process. Return the problem or None, and whether that may be cached."""
    # Imported by name, as the child does, because the check is built on this layer.
    first_problem = resolve_name("fednas.check.brief:first_fault")
    try:
        with activity(lambda: f"Checking {device}"):
            return first_problem(device), True
    except (FedNASError, RuntimeError) as error:
        first_line, _, _ = str(error).strip().partition("\n")
        return first_line.rstrip("."), False
