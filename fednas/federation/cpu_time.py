"""A clock of CPU time that also counts what worker processes have spent on this one's tasks.

Workers report their time beside an answer and never in it, so traffic stays equal for equal runs.
"""

import threading
import time

_lock = threading.Lock()
_of_workers = 0.0


def cpu_seconds() -> float:
    """Read the clock. As with `time.process_time`, only a difference has a meaning."""
    return time.process_time() + _of_workers


def count_worker(seconds: float) -> None:
    """Advance the clock by what a task took in another process."""
    global _of_workers
    with _lock:
        _of_workers += seconds
