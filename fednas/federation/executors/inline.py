"""Clients one after another, in this process."""

from collections.abc import Iterator
from contextlib import contextmanager

from fednas.federation.executors.base import Executor, Workload
from fednas.federation.tasks import Execute
from fednas.federation.worker import Worker


class Inline(Executor):
    @contextmanager
    def start(self, workload: Workload) -> Iterator[Execute]:
        # The run has already set this process's thread count.
        worker = Worker(workload.device, workload.kernel_threads)
        yield lambda tasks: map(worker.perform, tasks)
