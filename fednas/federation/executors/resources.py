"""The cores and memory that this process may use, which can be far less than the machine has."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import joblib
import psutil

PARALLEL_JOBS = "FEDNAS_PARALLEL_JOBS"
CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
MEGABYTE = 2**20


def parallel_jobs() -> int:
    """How many runs share this machine. A sweep tells its jobs."""
    return _variable(PARALLEL_JOBS) or 1


def cores() -> int:
    """The least of what the affinity mask, the control groups and SLURM allow."""
    granted = _variable("SLURM_CPUS_PER_TASK") or _variable("SLURM_CPUS_ON_NODE")
    return min(joblib.cpu_count(), granted or sys.maxsize)


def idle_cores() -> int:
    """Whole cores that nothing else is using. Threads that must share one wait for each other."""
    whole = psutil.cpu_count(logical=False) or 1
    return min(cores(), whole - round(psutil.getloadavg()[0]))


def free_memory() -> int:
    """Bytes: the least of what the machine, the control groups and SLURM have left."""
    limits = [psutil.virtual_memory().available]
    per_core = _variable("SLURM_MEM_PER_CPU")
    if granted := _variable("SLURM_MEM_PER_NODE") or per_core * cores():
        limits.append(granted * MEGABYTE - psutil.Process().memory_info().rss)
    for group in _memory_groups():
        limit = (_text(group / "memory.max") or _text(group / "memory.limit_in_bytes")).strip()
        if limit.isdecimal():  # and not `max`
            # Cached files count as used, but the kernel gives them up.
            usage = dict(channel.split() for channel in _text(group / "memory.stat").splitlines())
            limits.append(int(limit) - int(usage.get("anon") or usage.get("total_rss") or 0))
    return max(0, min(limits))


def peak_memory() -> int:
    """The most bytes that this process has held."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    # Linux's getrusage would also count what the parent held when it started this process.
    if kilobytes := re.search(r"VmHWM:\s*(\d+)", _text(Path("/proc/self/status"))):
        return int(kilobytes[1]) * 1024
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _memory_groups() -> Iterator[Path]:
    """This process's groups and their ancestors, in version 1 or 2: a limit on any one binds."""
    for channel in _text(MEMBERSHIP).splitlines():
        _, controllers, path = channel.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / each for each in (group, *group.parents))


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _variable(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0
