"""Clients side by side, in processes that live for the whole run.

A worker is a newly spawned interpreter at the end of two pipes. `multiprocessing` would run the
user's script again in each one, and its pools break as a whole when one worker is killed. Loky
restarts a worker whose memory grows, as ours does when a larger network begins.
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
from fednas.federation.cpu_time import count_worker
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
    @contextmanager
    def start(self, workload: Workload) -> Iterator[Execute]:
        if devices := worker_devices(workload.device, self.workers or workload.room()):
            with closing(Pool(workload, len(devices))) as pool:
                yield pool.execute
        else:
            with Inline().start(workload) as execute:
                yield execute


class Pool:
    """A thread waits on each busy worker, and replaces it if it dies."""

    def __init__(self, workload: Workload, size: int) -> None:
        devices = worker_devices(workload.device, size)
        self._workload, packed = workload, workload.packed()
        self._workers = [_Process(device, workload.threads, packed) for device in devices]
        self._idle: SimpleQueue[_Process] = SimpleQueue()
        self._threads = ThreadPoolExecutor(size)
        self._closed, self._restarting = False, threading.Lock()
        self._starts = [self._threads.submit(self._admit, worker) for worker in self._workers]

    @property
    def ready(self) -> bool:
        return all(start.done() for start in self._starts)

    def execute(self, tasks: Iterable[Envelope]) -> Iterator[Message]:
        size = len(self._workers)
        return in_order(lambda task: self._threads.submit(self._perform, task), tasks, size)

    def close(self) -> None:
        with self._restarting:
            self._closed = True
            for worker in self._workers:
                worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.release()

    def _admit(self, worker: "_Process") -> None:
        worker.await_start()
        self._idle.put(worker)

    def _perform(self, task: Envelope) -> Any:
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
        """End it, which leaves its memory to the others on its device. The last one stays."""
        with self._restarting:
            peers = [w for w in self._workers if w.device == worker.device and not w.retired]
            if self._closed or len(peers) == 1:
                return False
            worker.retired = True
            worker.release()
        log.warning("Memory ran out on %s, which goes on with one worker fewer.", worker.device)
        return True

    def _perform_on(self, worker: "_Process", task: Envelope) -> Any:
        for attempt in range(1, ATTEMPTS + 1):
            with suppress(EOFError, OSError, pickle.UnpicklingError):
                return worker.perform(task.message)
            with self._restarting:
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
    def __init__(self, device: torch.device, threads: int, workload: bytes) -> None:
        self.device, self.retired, self._workload = device, False, workload
        self._environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(threads))
        self.spawn()

    def spawn(self) -> None:
        self._payload: bytes | None = None
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", PROGRAM, str(self.device), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._environment,
            # Ctrl-C is for the driver alone, which then ends its workers.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def await_start(self) -> None:
        """Also returns if the worker has died, which its first task then finds out."""
        with suppress(OSError, ValueError):
            child.send(self._process.stdin, self._workload)
            any(channel.endswith(child.READY) for channel in self._process.stdout)

    def perform(self, message: Message) -> Message:
        """A round's tasks share their payload, which a worker then gets only once."""
        is_new, self._payload = message.payload is not self._payload, message.payload
        child.send(self._process.stdin, (message.header, message.payload if is_new else None))
        answer, cpu_seconds = pickle.load(self._process.stdout)
        count_worker(cpu_seconds)
        if isinstance(answer, FedNASError):
            raise answer
        return answer

    def kill(self) -> None:
        self._process.kill()

    def release(self) -> None:
        self.kill()
        with suppress(OSError), self._process:  # closes its pipes, and waits for it
            pass
