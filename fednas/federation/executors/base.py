"""What an executor is given, what it must provide, and what all parallel ones share."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Protocol

import torch

from fednas.errors import ClientError
from fednas.federation.drivers import each_of
from fednas.federation.executors import resources
from fednas.federation.tasks import Execute, Task
from fednas.options import Component, Count

OUTSTANDING_PER_WORKER = 2


@dataclass(frozen=True)
class Workload:
    device: torch.device
    threads: int  # for each client
    tasks_per_round: int
    kernel_threads: int = 1  # for each client's fused kernels, where `threads` is fewer

    def devices(self) -> list[torch.device]:
        return each_of(self.device)

    def room(self) -> int:
        """How many workers can be busy at once: one for each core or GPU of this job's share."""
        if self.device.type == "cpu":
            places = resources.cores() // self.threads
        else:
            places = len(self.devices())
        return max(1, min(places // resources.parallel_jobs(), self.tasks_per_round))

    def with_spare_cores(self, workers: int) -> "Workload":
        """Only the fused kernels get them: torch's own sums would change with their number."""
        spare = resources.idle_cores() // resources.parallel_jobs() // workers
        return replace(self, kernel_threads=max(1, spare))


class Executor(Component):
    """Its fields are the `executor.*` keys."""

    workers: Count | None = None

    @abstractmethod
    def start(self, workload: Workload) -> AbstractContextManager[Execute]:
        """Workers live until the context ends, however it ends."""


class Promise(Protocol):
    def result(self, timeout: float) -> Any: ...

    def cancel(self) -> Any: ...


def in_order(
    submit: Callable[[Task], Promise], tasks: Iterable[Task], workers: int
) -> Iterator[Any]:
    """Answers in the tasks' order. Few are asked for ahead, so memory does not grow with them."""
    tasks = iter(tasks)
    pending: deque[Promise] = deque()
    try:
        while True:
            free = OUTSTANDING_PER_WORKER * workers - len(pending)
            pending.extend(map(submit, islice(tasks, free)))
            if not pending:
                return
            yield _awaited(pending[0])
            pending.popleft()
    finally:
        for promise in pending:
            promise.cancel()


def _awaited(promise: Promise) -> Any:
    while True:
        with suppress(TimeoutError):  # on Windows, Ctrl-C cannot end a wait
            return promise.result(timeout=1)


def workers_died(task: Task) -> ClientError:
    return ClientError(
        f"Client {task.client.id!r} failed in round {task.round}: its workers kept dying. "
        "The usual cause is too little memory: lower executor.workers or batch_size. "
        "executor=inline shows any other cause."
    )
