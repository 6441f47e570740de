"""The pace at which both ends of a study say how a long wait is going."""

import time

FIRST_SECONDS, INTERVAL_SECONDS = 10, 60


class Reminder:
    """Falls due soon after it is made, and then now and again."""

    def __init__(self) -> None:
        self._due_at = time.monotonic() + FIRST_SECONDS

    def is_due(self) -> bool:
        if time.monotonic() < self._due_at:
            return False
        self._due_at = time.monotonic() + INTERVAL_SECONDS
        return True
