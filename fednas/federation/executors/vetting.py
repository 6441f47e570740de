"""A GPU takes a brief check before its first run. A bad kernel can abort, so a child takes it."""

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

FORMAT = 1
PATIENCE_SECONDS = 900
VERDICT = "fednas verdict: "
PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; from fednas.check.brief import main; main(sys.argv[1])"
)
CHECKED_CODE = ("check", "data", "learners", "models", "on_device.py", "tensors.py")

log = logging.getLogger(__name__)


def fault_of(device: torch.device) -> str | None:
    """Why one device must not be trained on, if there is a reason."""
    if device.type == "cpu":
        return None
    if obstacle := drivers.obstacle(device):
        return obstacle
    try:
        fault = json.loads(_memo(device).read_bytes())["fault"]
    except (OSError, ValueError, KeyError, TypeError):
        fault, lasting = _brief_check(device)
        if lasting:
            remember(device, fault)
    return fault and (
        f"The {drivers.device_name(device)} failed its check with {drivers.software(device)}: "
        f"{fault}. `fednas check device={device}` tries it again, and prints what a bug report "
        "needs. Another version of torch may mend it."
    )


def remember(device: torch.device, fault: str | None) -> None:
    with suppress(FedNASError):  # with a read-only cache, each run takes the check
        write_bytes(_memo(device), json.dumps({"format": FORMAT, "fault": fault}).encode())


def _memo(device: torch.device) -> Path:
    places = (Path(__file__).parents[2] / name for name in CHECKED_CODE)
    files = sorted(file for place in places for file in (place, *place.rglob("*.py")))
    code = hashlib.sha256(b"".join(file.read_bytes() for file in files if file.is_file()))
    key = FORMAT, drivers.device_name(device), drivers.software(device), code.hexdigest()
    return cache_file("device", key, ".json")


def _brief_check(device: torch.device) -> tuple[str | None, bool]:
    """The fault, and whether the same would happen again. A full or busy GPU may be free later."""
    log.info("Checking that %s computes the right thing. The result is remembered.", device)
    if is_closed_to_children(device):  # as in a notebook that has used the GPU
        return _check_here(device)
    command = [sys.executable, "-c", PROGRAM, str(device), *sys.path]
    try:
        with activity(lambda: f"Checking {device}"):
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=PATIENCE_SECONDS,
            )
    except subprocess.TimeoutExpired:
        return f"it gave no answer in {PATIENCE_SECONDS // 60} minutes", False
    _, answered, verdict = done.stdout.rpartition(VERDICT)
    if answered:
        return json.loads(verdict.splitlines()[0]), True
    last_words = "".join(done.stderr.strip().splitlines()[-1:]).rstrip(".")
    crashed = -done.returncode in (signal.SIGABRT, signal.SIGSEGV)
    return f"it ended with code {done.returncode} ({last_words or 'and no message'})", crashed


def _check_here(device: torch.device) -> tuple[str | None, bool]:
    # By name, as the child does, because the check is built on this layer.
    first_fault = resolve_name("fednas.check.brief:first_fault")
    try:
        with activity(lambda: f"Checking {device}"):
            return first_fault(device), True
    except (FedNASError, RuntimeError) as error:
        return str(error).strip().partition("\n")[0].rstrip("."), False
