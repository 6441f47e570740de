"""The cores and memory that this process may use, which can be far less than the machine has.

Limits come from the CPU affinity mask, from Linux's control groups (cgroups) and from SLURM.
"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import joblib
import psutil

PARALLEL_JOBS = "FEDNAS_PARALLEL_JOBS"
CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")  # lists this process's control groups
MEGABYTE = 2**20


def parallel_jobs() -> int:
    """Return how many runs share this machine. A sweep tells its jobs that in a variable."""
    return _environment_number(PARALLEL_JOBS) or 1


def cores() -> int:
    """Return the fewest cores that the affinity mask, the control groups or SLURM allow."""
    granted = _environment_number("SLURM_CPUS_PER_TASK")
    if not granted:
        granted = _environment_number("SLURM_CPUS_ON_NODE")
    return min(joblib.cpu_count(), granted) if granted else joblib.cpu_count()


def idle_cores() -> int:
    """Count the physical cores that this process may use, and that nothing else is using.

    Threads that have to share a core wait for each other. An overloaded machine gives less than 1.
    """
    physical = psutil.cpu_count(logical=False) or 1
    return min(cores(), physical - round(psutil.getloadavg()[0]))


def free_memory() -> int:
    """Return the fewest bytes that the machine, the control groups or SLURM have left."""
    remaining = [psutil.virtual_memory().available]
    slurm_megabytes = _environment_number("SLURM_MEM_PER_NODE")
    if not slurm_megabytes:
        slurm_megabytes = _environment_number("SLURM_MEM_PER_CPU") * cores()
    if slurm_megabytes:
        remaining.append(slurm_megabytes * MEGABYTE - psutil.Process().memory_info().rss)
    for group in _memory_groups():
        # Versions 2 and 1 of control groups have different names for the limit and the usage.
        limit = _read_or_empty(group / "memory.max")
        if not limit:
            limit = _read_or_empty(group / "memory.limit_in_bytes")
        if limit.strip().isdecimal():  # and not `max`
            # The total usage would count cached files, but the kernel gives those up.
            lines = _read_or_empty(group / "memory.stat").splitlines()
            usage = dict(line.split() for line in lines)
            remaining.append(int(limit) - int(usage.get("anon", usage.get("total_rss", 0))))
    return max(0, min(remaining))


def peak_memory() -> int:
    """Return the most bytes of memory that this process has held so far."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    # Linux's getrusage would also count what the parent held when it started this process.
    if kilobytes := re.search(r"VmHWM:\s*(\d+)", _read_or_empty(Path("/proc/self/status"))):
        return int(kilobytes[1]) * 1024
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _memory_groups() -> Iterator[Path]:
    """List the folders of this process's memory control groups, in version 1 or 2.

    Their ancestors are listed too, because a limit on any one of them applies.
    """
    for line in _read_or_empty(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield CGROUPS / controllers / folder


def _read_or_empty(file: Path) -> str:
    """Return a file's text, or "" if it cannot be read."""
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _environment_number(name: str) -> int:
    """Return the whole number in that environment variable, or 0 if it holds none."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0
