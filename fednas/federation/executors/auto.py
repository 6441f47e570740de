"""`executor=auto`: runs clients in this process until worker processes would repay their start.

A `Workload` holds what a worker needs to play the simulated sites: their data, the device and the
number of threads. An `Envelope` is one serialized task for one site.
"""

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
from fednas.site.drivers import single_devices
from fednas.site.gpu_use import workers_that_fit
from fednas.site.messages import Message
from fednas.site.worker import Worker

START_SECONDS = 8.0  # for a worker to import its libraries and build its learner
MEMORY_MARGIN = 1.25  # a worker is expected to need this many times this process's peak memory

log = logging.getLogger(__name__)


class Auto(Executor):
    """An executor that chooses between this process and worker processes."""

    def start(self, workload: Workload) -> AbstractContextManager[Execute]:
        """Choose where the workload's tasks run, and return a context with the function for it."""
        if self.reserves(workload.device):  # a first task here would keep a GPU from its worker
            return Processes(workers=self.workers).start(workload)
        if has_exclusive_gpu(workload.device):
            return Inline().start(workload)
        workers = self.workers or _max_workers(workload)
        # Only the fused kernels get spare cores: torch's own sums would change with their number.
        cores_per_worker = resources.idle_cores() // resources.parallel_jobs() // workers
        workload = replace(workload, kernel_threads=max(1, cores_per_worker))
        if workers == 1:
            return Inline().start(workload)
        if self.workers:
            return Processes(workers=workers).start(workload)
        return closing(_Adaptive(workload))

    def reserves(self, device: torch.device) -> bool:
        """Tell whether the run's own process must keep off `device`, to leave it to the workers.

        It must with several GPUs, if any admits only one process. A single such GPU is simply used
        by the run's own process.
        """
        return has_exclusive_gpu(device) and len(single_devices(device)) > 1


def _max_workers(workload: Workload) -> int:
    """Return how many workers could be busy at once, if memory allowed.

    Small networks leave a GPU waiting for Python, so CUDA too takes a worker for each CPU core.
    """
    if workload.device.type == "cuda":
        return max(workload.max_workers(), replace(workload, device=CPU).max_workers())
    return workload.max_workers()


class _Adaptive:
    """Carries out tasks in this process, and moves to workers once the run proves long enough.

    Where a task runs does not change its answer, so timing may decide that.
    """

    def __init__(self, workload: Workload) -> None:
        """Begin with a worker object in this process, and no worker processes."""
        self._workload = workload
        self._local_worker: Worker | None = workload.worker()
        self._local_seconds = 0.0  # that tasks have taken in this process
        self._pool: Pool | None = None
        self._has_tried_workers = False

    def __call__(self, envelopes: Iterable[Envelope]) -> Iterator[Message]:
        """Carry out the tasks, here or on the workers, and yield their answers in order."""
        envelopes = iter(envelopes)
        is_long_run = self._workload.seconds > 2 * START_SECONDS
        for envelope in envelopes:
            workers_pay_off = is_long_run or self._local_seconds > START_SECONDS / 2
            if workers_pay_off and not self._has_tried_workers:
                self._start_workers()
            # Short tasks go on here while the workers start, unless they would take their memory.
            if self._pool and (self._pool.ready or is_long_run or self._local_worker is None):
                self._local_worker = None
                yield from self._pool.execute(chain([envelope], envelopes))
            else:
                yield self._perform_here(envelope)

    def close(self) -> None:
        """End the worker processes, if any were started."""
        if self._pool:
            self._pool.close()

    def _perform_here(self, envelope: Envelope) -> Message:
        """Carry out one task in this process, count its time, and return its answer."""
        started = time.perf_counter()
        if self._local_worker is None:
            self._local_worker = self._workload.worker()
        answer = self._local_worker.perform(envelope.message)
        self._local_seconds += time.perf_counter() - started
        return answer

    def _start_workers(self) -> None:
        """Start as many worker processes as cores and memory allow, unless that is only one.

        The tasks so far, or those of the time estimate, have shown how much memory each will need.
        """
        self._has_tried_workers = True
        jobs = resources.parallel_jobs()
        device = self._workload.device
        bytes_per_worker = MEMORY_MARGIN * resources.peak_memory()
        workers_in_memory = int(resources.free_memory() / jobs / bytes_per_worker)
        workers = min(_max_workers(self._workload), workers_in_memory)
        if device.type == "cuda":
            self._local_worker = None  # which frees its GPU memory for the workers
            workers = min(workers, workers_that_fit(device, MEMORY_MARGIN) // jobs)
        if workers > 1:
            with suppress(FedNASError):  # code that cannot be sent to them stays here
                self._pool = Pool(self._workload, workers)
                log.info("Starting %d workers.", workers)
