"""`executor=processes`: runs clients' tasks in parallel, in processes that last for the whole run.

A worker is a newly spawned interpreter at the end of two pipes, which runs `child.serve`.
`multiprocessing` would run the user's script again in each one, and its pools break as a whole when
one worker is killed. Loky restarts a worker whose memory grows, as ours does when a larger network
begins.

A `Workload` holds what a worker needs to play the simulated sites. An `Envelope` is one serialized
task (a `Message`: a JSON header and a payload of tensors) with the site that it is for.
"""

import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from queue import SimpleQueue
from typing import Any

import torch

from fednas.errors import OUT_OF_MEMORY, FedNASError
from fednas.federation.channel import Envelope, Execute
from fednas.federation.cpu_time import add_worker_time
from fednas.federation.executors import child
from fednas.federation.executors.base import Executor, Workload, in_order, workers_died
from fednas.federation.executors.devices import worker_devices
from fednas.federation.executors.inline import Inline
from fednas.site.messages import Message

ATTEMPTS = 3  # at a task whose worker dies
PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {child.__name__} import serve; serve()"
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

log = logging.getLogger(__name__)


class Processes(Executor):
    """An executor with a pool of worker processes on this machine."""

    @contextmanager
    def start(self, workload: Workload) -> Iterator[Execute]:
        """Start the workers, and provide a function that takes tasks and yields their answers.

        If no worker could use the workload's GPU, the tasks run in this process instead.
        """
        devices = worker_devices(workload.device, self.workers or workload.max_workers())
        if devices:
            with closing(Pool(workload, len(devices))) as pool:
                yield pool.execute
        else:
            with Inline().start(workload) as execute:
                yield execute


class Pool:
    """A set of worker processes. A thread waits on each busy one, and replaces it if it dies."""

    def __init__(self, workload: Workload, size: int) -> None:
        """Spawn `size` workers for the workload, and return without waiting for them to start."""
        devices = worker_devices(workload.device, size)
        packed_workload = workload.packed()
        self._workload = workload
        self._workers = [_Process(device, workload.threads, packed_workload) for device in devices]
        self._idle: SimpleQueue[_Process] = SimpleQueue()
        self._threads = ThreadPoolExecutor(size)
        self._closed = False
        self._lock = threading.Lock()  # held while workers are ended or replaced
        self._starts = [self._threads.submit(self._admit, worker) for worker in self._workers]

    @property
    def ready(self) -> bool:
        """Whether all workers have finished starting."""
        return all(start.done() for start in self._starts)

    def execute(self, tasks: Iterable[Envelope]) -> Iterator[Message]:
        """Carry out the tasks on the workers, and yield their answers in the tasks' order."""
        size = len(self._workers)
        return in_order(lambda task: self._threads.submit(self._perform, task), tasks, size)

    def close(self) -> None:
        """Kill all workers, even busy ones, and wait for them and for their threads to end."""
        with self._lock:
            self._closed = True
            for worker in self._workers:
                worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.release()

    def _admit(self, worker: "_Process") -> None:
        """Wait for a new worker to start, and then make it available for tasks."""
        worker.await_start()
        self._idle.put(worker)

    def _perform(self, task: Envelope) -> Any:
        """Carry out a task on the next idle worker, and return its answer.

        If memory runs out, that worker is ended for good, and another one tries the task again.
        """
        while True:
            worker = self._idle.get()
            try:
                return self._perform_on(worker, task)
            except FedNASError as error:
                if not (OUT_OF_MEMORY in str(error) and self._retire(worker)):
                    raise
            finally:
                if not worker.retired:
                    self._idle.put(worker)

    def _retire(self, worker: "_Process") -> bool:
        """End a worker for good, to leave its memory to the others on its device.

        Returns:
            Whether it was ended. The last worker on a device is not.
        """
        with self._lock:
            on_device = [other for other in self._workers if other.device == worker.device]
            if self._closed or sum(not other.retired for other in on_device) == 1:
                return False
            worker.retired = True
            worker.release()
        log.warning("Memory ran out on %s, which goes on with one worker fewer.", worker.device)
        return True

    def _perform_on(self, worker: "_Process", task: Envelope) -> Any:
        """Carry out a task on that worker, and return its answer, or None if the pool has closed.

        A worker that dies is spawned anew, and gets the task again, for `ATTEMPTS` tries in all.
        """
        for attempt in range(1, ATTEMPTS + 1):
            with suppress(EOFError, OSError, pickle.UnpicklingError):  # the worker has died
                return worker.perform(task.message)
            with self._lock:
                if self._closed:
                    return None
                worker.release()
                worker.spawn()
            if attempt < ATTEMPTS:
                client = self._workload.holdings.clients[task.site]
                log.warning("A worker died. Client %r starts again.", client.id)
            worker.await_start()
        raise workers_died(task, self._workload)


class _Process:
    """The parent's handle on one worker process."""

    def __init__(self, device: torch.device, threads: int, packed_workload: bytes) -> None:
        """Spawn a worker for a pickled `Workload`, which computes on `device` with `threads`."""
        self.device = device
        self.retired = False  # whether it has been ended for good, to free memory
        self._packed_workload = packed_workload
        self._environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(threads))
        self.spawn()

    def spawn(self) -> None:
        """Launch a new interpreter for this worker, without waiting for it to be ready."""
        self._last_payload: bytes | None = None
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", PROGRAM, str(self.device), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._environment,
            # Ctrl-C is for the parent alone, which then ends its workers.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def await_start(self) -> None:
        """Send the worker its workload, and wait until it says that it is ready.

        This also returns if the worker has died, which its first task then finds out.
        """
        with suppress(OSError, ValueError):
            child.send(self._process.stdin, self._packed_workload)
            for line in self._process.stdout:
                if line.endswith(child.READY):
                    break

    def perform(self, message: Message) -> Message:
        """Send the worker a task, and return its answer, or raise its error.

        A round's tasks share their payload, so it is only sent if it is not the last task's.
        """
        new_payload = None if message.payload is self._last_payload else message.payload
        self._last_payload = message.payload
        child.send(self._process.stdin, (message.header, new_payload))
        answer, cpu_seconds = pickle.load(self._process.stdout)
        add_worker_time(cpu_seconds)
        if isinstance(answer, FedNASError):
            raise answer
        return answer

    def kill(self) -> None:
        """Kill the process, without waiting for it."""
        self._process.kill()

    def release(self) -> None:
        """Kill the process, close its pipes, and wait for it to end."""
        self.kill()
        with suppress(OSError), self._process:  # leaving Popen's context closes and waits
            pass
