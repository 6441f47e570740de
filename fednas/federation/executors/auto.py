"""Clients in this process, until their pace shows that workers would repay their start."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

from fednas.errors import FedNASError
from fednas.federation.executors import resources
from fednas.federation.executors.base import Executor, Workload
from fednas.federation.executors.inline import Inline
from fednas.federation.executors.packing import packed
from fednas.federation.executors.processes import Pool, Processes
from fednas.federation.gpu_use import workers_that_fit
from fednas.federation.tasks import Execute, Probe, Task, Train
from fednas.federation.worker import Worker
from fednas.seeding import CPU

START_SECONDS = 8.0  # for a worker to import its libraries and build its learner
LONG_TASK_BATCHES = 16
MEMORY_MARGIN = 1.25

log = logging.getLogger(__name__)


class Auto(Executor):
    def start(self, workload: Workload) -> AbstractContextManager[Execute]:
        workers = self.workers or _most_workers(workload)
        workload = workload.with_spare_cores(workers)
        if workers == 1:
            return Inline().start(workload)
        if self.workers:
            return Processes(workers=workers).start(workload)
        return _adaptive(workload)


def _most_workers(workload: Workload) -> int:
    """Small networks leave a GPU waiting for Python, so it too takes a worker for each core."""
    if workload.device.type != "cuda":
        return workload.room()
    return max(workload.room(), replace(workload, device=CPU).room())


@contextmanager
def _adaptive(workload: Workload) -> Iterator[Execute]:
    with closing(_Adaptive(workload)) as adaptive:
        yield adaptive.execute


class _Adaptive:
    """Where a task runs does not change its answer, so timing may decide that."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._room = workload, _most_workers(workload)
        self._here = Worker(workload.device, workload.kernel_threads)
        self._pool: Pool | None = None
        self._paces: list[float] = []  # seconds an image and epoch, in the last two tasks here
        self._probing_seconds = 0.0

    def execute(self, tasks: Iterable[Task]) -> Iterator[Any]:
        tasks, on_gpu = iter(tasks), self._workload.device.type == "cuda"
        for task in tasks:
            if self._pool is None and self._room > 1:
                if isinstance(task, Train):
                    self._consider_workers(task)
                elif self._probing_seconds > START_SECONDS / 2:  # and training is still to come
                    self._start_workers(task)
            # Short tasks go on here while the workers start, unless they would take their memory.
            if self._pool and (
                self._pool.ready or on_gpu or self._seconds(task) > START_SECONDS / 4
            ):
                self._here.forget()
                yield from self._pool.execute(chain([task], tasks))
            else:
                yield self._timed(task)

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _consider_workers(self, task: Train) -> None:
        settings, train = task.blueprint.settings, task.client.train
        if len(train) > LONG_TASK_BATCHES * settings.batch_size:
            # A sample shows the pace and the memory, without leaving cores idle for a whole task.
            sample = replace(task.client, train=train[: 2 * settings.batch_size])
            while len(self._paces) < 2:
                self._timed(replace(task, client=sample))
        # The first task also warms up, and so says little unless it was slow.
        if not self._paces or (len(self._paces) == 1 and self._seconds(task) < START_SECONDS):
            return
        tasks_left = self._workload.tasks_per_round * (settings.rounds - task.round + 1)
        if tasks_left * self._seconds(task) * (1 - 1 / self._room) > START_SECONDS:
            self._start_workers(task)

    def _start_workers(self, task: Task) -> None:
        share = resources.free_memory() / resources.parallel_jobs()
        self._room = min(self._room, int(share / (MEMORY_MARGIN * resources.peak_memory())))
        if self._workload.device.type == "cuda":
            self._here.forget()
            on_gpus = workers_that_fit(self._workload.device, MEMORY_MARGIN)
            self._room = min(self._room, max(1, on_gpus // resources.parallel_jobs()))
        try:
            packed(task.blueprint)
        except FedNASError:
            self._room = 1
        if self._room > 1:
            log.info("Starting %d workers.", self._room)
            self._pool = Pool(self._workload, self._room)

    def _timed(self, task: Task) -> Any:
        started = time.perf_counter()
        answer = self._here.perform(task)
        if isinstance(task, Train):
            self._paces = [*self._paces[-1:], (time.perf_counter() - started) / _images(task)]
        elif isinstance(task, Probe):
            self._probing_seconds += time.perf_counter() - started
        return answer

    def _seconds(self, task: Task) -> float:
        return min(self._paces, default=0) * _images(task)


def _images(task: Task) -> int:
    return max(1, len(task.client.train)) * task.blueprint.settings.local_epochs
