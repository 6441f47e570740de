"""A clock of CPU time that also counts what worker processes have spent on this process's tasks.

Workers report their time beside an answer and never in it, so traffic stays equal for equal runs.
"""

import threading
import time

_lock = threading.Lock()
_worker_seconds = 0.0


def cpu_seconds() -> float:
    """Return the CPU seconds of this process and its workers. Only differences have a meaning."""
    return time.process_time() + _worker_seconds


def add_worker_time(seconds: float) -> None:
    """Advance the clock by the CPU seconds that a task took in another process."""
    global _worker_seconds
    with _lock:
        _worker_seconds += seconds
