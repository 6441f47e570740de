"""The bytes that go to clients and come back, and what they compute, from tasks and answers."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from fednas.federation.tasks import Execute, Task

SCORING_TRAFFIC = ("scoring_bytes_up", "scoring_bytes_down")


@dataclass
class Meter:
    """An `Execute` around another."""

    execute: Execute
    up: int = 0
    down: int = 0
    macs: int = 0

    def __call__(self, tasks: Iterable[Task]) -> Iterator[Any]:
        travelled: deque[bool] = deque()

        def sent() -> Iterator[Task]:
            for task in tasks:
                travelled.append(task.client.is_real)
                self.down += travelled[-1] * task.shared.layout.nbytes
                yield task

        for answer in self.execute(sent()):
            self.up += travelled.popleft() * answer.nbytes
            self.macs += answer.macs
            yield answer
