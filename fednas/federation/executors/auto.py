"""Clients in this process, until the run has shown that workers would repay their start."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from itertools import chain

import torch

from fednas.errors import FedNASError
from fednas.federation.channel import Envelope, Execute
from fednas.federation.executors import resources
from fednas.federation.executors.base import Executor, Workload
from fednas.federation.executors.devices import has_exclusive_gpu
from fednas.federation.executors.inline import Inline
from fednas.federation.executors.processes import Pool, Processes
from fednas.seeding import CPU
from fednas.site.drivers import each_of
from fednas.site.gpu_use import workers_that_fit
from fednas.site.messages import Message
from fednas.site.worker import Worker

START_SECONDS = 8.0  # for a worker to import its libraries and build its learner
MEMORY_MARGIN = 1.25

log = logging.getLogger(__name__)


class Auto(Executor):
    def start(self, workload: Workload) -> AbstractContextManager[Execute]:
        if self.reserves(workload.device):  # a first task here would keep a GPU from its worker
            return Processes(workers=self.workers).start(workload)
        if has_exclusive_gpu(workload.device):
            return Inline().start(workload)
        workers = self.workers or _most_workers(workload)
        # Only the fused kernels get spare cores: torch's own sums would change with their number.
        spare = resources.idle_cores() // resources.parallel_jobs() // workers
        workload = replace(workload, kernel_threads=max(1, spare))
        if workers == 1:
            return Inline().start(workload)
        if self.workers:
            return Processes(workers=workers).start(workload)
        return closing(_Adaptive(workload))

    def reserves(self, device: torch.device) -> bool:
        """A single exclusive GPU has room for one process, and the run's own is that one."""
        return has_exclusive_gpu(device) and len(each_of(device)) > 1


def _most_workers(workload: Workload) -> int:
    """Small networks leave a GPU waiting for Python, so it too takes a worker for each core."""
    shared = replace(workload, device=CPU).room() if workload.device.type == "cuda" else 1
    return max(workload.room(), shared)


class _Adaptive:
    """Where a task runs does not change its answer, so timing may decide that."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._decided, self._spent = workload, False, 0.0
        self._here: Worker | None = workload.worker()
        self._pool: Pool | None = None

    def __call__(self, envelopes: Iterable[Envelope]) -> Iterator[Message]:
        envelopes, is_long = iter(envelopes), self._workload.seconds > 2 * START_SECONDS
        for envelope in envelopes:
            if not self._decided and (is_long or self._spent > START_SECONDS / 2):
                self._start_workers()
            # Short tasks go on here while the workers start, unless they would take their memory.
            if self._pool and (self._pool.ready or is_long or self._here is None):
                self._here = None
                yield from self._pool.execute(chain([envelope], envelopes))
            else:
                started, self._here = time.perf_counter(), self._here or self._workload.worker()
                answer = self._here.perform(envelope.message)
                self._spent += time.perf_counter() - started
                yield answer

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _start_workers(self) -> None:
        """The work so far, or the estimate's, has shown how much memory each will need."""
        self._decided, jobs, device = True, resources.parallel_jobs(), self._workload.device
        needs = MEMORY_MARGIN * resources.peak_memory()
        room = min(_most_workers(self._workload), int(resources.free_memory() / jobs / needs))
        if device.type == "cuda":
            self._here = None
            room = min(room, workers_that_fit(device, MEMORY_MARGIN) // jobs)
        if room > 1:
            with suppress(FedNASError):  # code that cannot be sent to them stays here
                self._pool = Pool(self._workload, room)
                log.info("Starting %d workers.", room)
