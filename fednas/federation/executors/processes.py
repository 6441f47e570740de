"""Clients side by side, in processes that live for the whole run.

A worker is a newly spawned interpreter at the end of two pipes. `multiprocessing` would run the
user's script again in each one, and its pools break as a whole when one worker is killed.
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
from itertools import cycle, islice
from queue import SimpleQueue
from typing import Any

import torch

from fednas.errors import OUT_OF_MEMORY, FedNASError
from fednas.federation.executors import child
from fednas.federation.executors.base import Executor, Workload, in_order, workers_died
from fednas.federation.executors.packing import packed
from fednas.federation.tasks import Execute, Task

ATTEMPTS = 3  # at a task whose worker dies
PROGRAM = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    f"from {child.__name__} import serve; serve(sys.argv[1], *map(int, sys.argv[2:4]))"
)
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

log = logging.getLogger(__name__)


class Processes(Executor):
    @contextmanager
    def start(self, workload: Workload) -> Iterator[Execute]:
        with closing(Pool(workload, self.workers or workload.room())) as pool:
            yield pool.execute


class Pool:
    """A thread waits on each busy worker, and replaces it if it dies."""

    def __init__(self, workload: Workload, size: int) -> None:
        devices = islice(cycle(workload.devices()), size)
        self._workers = [_Process(device, workload) for device in devices]
        self._idle: SimpleQueue[_Process] = SimpleQueue()
        self._threads = ThreadPoolExecutor(size)
        self._closed, self._restarting = False, threading.Lock()
        self._starts = [self._threads.submit(self._admit, worker) for worker in self._workers]

    @property
    def ready(self) -> bool:
        return all(start.done() for start in self._starts)

    def execute(self, tasks: Iterable[Task]) -> Iterator[Any]:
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

    def _perform(self, task: Task) -> Any:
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
            worker.kill()
            worker.release()
        log.warning("Memory ran out on %s, which goes on with one worker fewer.", worker.device)
        return True

    def _perform_on(self, worker: "_Process", task: Task) -> Any:
        for attempt in range(1, ATTEMPTS + 1):
            with suppress(EOFError, OSError):
                return worker.perform(task)
            with self._restarting:
                if self._closed:
                    return None
                worker.restart()
            if attempt < ATTEMPTS:
                log.warning("A worker died. Client %r starts again.", task.client.id)
            worker.await_start()
        raise workers_died(task)


class _Process:
    def __init__(self, device: torch.device, workload: Workload) -> None:
        self.device, self.retired = device, False
        arguments = map(str, (device, workload.threads, workload.kernel_threads))
        self._command = [sys.executable, "-c", PROGRAM, *arguments, *sys.path]
        self._environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(workload.threads))
        self._spawn()

    def _spawn(self) -> None:
        self._last: Task | None = None
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._environment,
            # Ctrl-C is for the driver alone, which then ends its workers.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._tasks, self._answers = self._process.stdin, self._process.stdout

    def await_start(self) -> None:
        """Also returns if the worker has died, which its first task then finds out."""
        any(line.endswith(child.READY) for line in self._answers)

    def perform(self, task: Task) -> Any:
        child.send(self._tasks, self._message(task))
        answer = pickle.loads(child.receive(self._answers))
        if isinstance(answer, FedNASError):
            raise answer
        self._last = task
        return answer

    def _message(self, task: Task) -> bytes:
        """Only what differs from the last task, so the global tensors go once a round."""
        last, self._last = self._last, None
        held = vars(last) if type(last) is type(task) else {}
        changes = {k: v for k, v in vars(task).items() if k not in held or held[k] is not v}
        return packed((type(task), changes))

    def restart(self) -> None:
        self.kill()
        self.release()
        self._spawn()

    def kill(self) -> None:
        self._process.kill()

    def release(self) -> None:
        for pipe in (self._tasks, self._answers):
            with suppress(OSError):
                pipe.close()
        self._process.wait()
