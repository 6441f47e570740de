"""The cores and memory that this process may use, which can be far less than the machine has."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

PARALLEL_JOBS = "FEDNAS_PARALLEL_JOBS"
CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
MEGABYTE = 2**20


def parallel_jobs() -> int:
    """How many runs share this machine. A sweep tells its jobs."""
    return _variable(PARALLEL_JOBS) or 1


def cores() -> int:
    """The least of what the affinity mask, the control groups and SLURM allow."""
    has_mask = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_mask else os.cpu_count()]
    limits.append(_variable("SLURM_CPUS_PER_TASK") or _variable("SLURM_CPUS_ON_NODE"))
    for group in _control_groups("cpu"):
        quota = _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:
            limits.append(max(1, round(quota[0] / quota[1])))
    return min((limit for limit in limits if limit), default=1)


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
    for group in _control_groups("memory"):
        if limit := _numbers(group / "memory.max", group / "memory.limit_in_bytes"):
            # Cached files count as used, but the kernel gives them up.
            usage = dict(line.split() for line in _text(group / "memory.stat").splitlines())
            limits.append(limit[0] - int(usage.get("anon") or usage.get("total_rss") or 0))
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


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, in version 1 or 2: a limit on any one binds."""
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / each for each in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """No limit is written as `max` or -1, and so is left out."""
    return [int(word) for file in files for word in _text(file).split() if word.isdecimal()]


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _variable(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0
