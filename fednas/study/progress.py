"""A timer that paces the log lines with which a site or the coordinator reports a long wait."""

import time

FIRST_SECONDS = 10
INTERVAL_SECONDS = 60


class Reminder:
    """A timer that falls due FIRST_SECONDS after it is made, and then every INTERVAL_SECONDS."""

    def __init__(self) -> None:
        self._due_at = time.monotonic() + FIRST_SECONDS

    def is_due(self) -> bool:
        """Tell whether it is time for a log line, and if so start the next interval."""
        if time.monotonic() < self._due_at:
            return False
        self._due_at = time.monotonic() + INTERVAL_SECONDS
        return True
