"""The interface of an executor, and the code that the parallel executors share.

An executor decides where a simulation's tasks run: in this process, in child processes or on Dask.
Wherever that is, a `Worker` object carries them out, playing any of the simulated sites. An
`Envelope` is one serialized task (a `Message`) with the site that it is for.
"""

import pickle
import sys
import traceback
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import cloudpickle
import torch

from fednas.errors import ClientError, FedNASError
from fednas.federation.channel import Envelope, Execute
from fednas.federation.executors import resources
from fednas.federation.executors.devices import has_exclusive_gpu
from fednas.options import Component, Count
from fednas.site.drivers import single_devices
from fednas.site.messages import TASK_TYPES, Message, Task, parse_task
from fednas.site.storage import Holdings
from fednas.site.worker import Worker

OUTSTANDING_PER_WORKER = 2  # tasks that are submitted and not yet answered


@dataclass(frozen=True)
class Workload:
    """What a worker needs to play a simulation's sites. It is sent once, and not with each task.

    Attributes:
        holdings: The sites' images, splits and folders.
        device: The device to compute on. A bare `cuda` means every GPU.
        threads: torch's number of threads for each client.
        tasks_per_round: The most tasks that can run at once.
        seconds: The time that one worker would take for the whole run, or 0 if it is unknown.
        kernel_threads: The threads for each client's fused CPU kernels, where `threads` is fewer.
        scripted: By name, the classes and functions of the user's script that the settings refer
            to. No worker could import them.
        task_types: All classes of tasks. Unpickling them imports their modules, after which a
            worker can parse any task.
    """

    holdings: Holdings
    device: torch.device
    threads: int
    tasks_per_round: int
    seconds: float = 0.0
    kernel_threads: int = 1
    scripted: dict[str, Any] = field(default_factory=dict)
    task_types: tuple[type[Task], ...] = field(default_factory=lambda: tuple(TASK_TYPES.values()))

    def max_workers(self) -> int:
        """Return how many workers this workload can keep busy at once on this machine."""
        return max_workers(self.device, self.threads, self.tasks_per_round)

    def worker(self) -> Worker:
        """Make a worker in the current process, which can carry out any site's tasks."""
        return Worker(self.holdings, self.device, self.kernel_threads)

    def packed(self) -> bytes:
        """Pickle this workload for another process. Raises an error for code that cannot be."""
        try:
            return cloudpickle.dumps(self)
        except (pickle.PicklingError, TypeError) as error:
            raise FedNASError(
                f"The learner or the model cannot be sent to a worker ({error}). "
                "Move it into a module of its own, or use executor=inline."
            ) from error


def max_workers(device: torch.device, threads: int, tasks_per_round: int) -> int:
    """Return how many workers can be busy at once, in this run's share of the cores or GPUs.

    Args:
        device: The run's device. A bare `cuda` means every GPU, and each takes one worker.
        threads: The CPU threads that each worker uses.
        tasks_per_round: The most tasks that can run at once.
    """
    slots = resources.cores() // threads if device.type == "cpu" else len(single_devices(device))
    return max(1, min(slots // resources.parallel_jobs(), tasks_per_round))


def worker_from(packed_workload: bytes, device: torch.device) -> Worker:
    """Set up a worker process from a pickled `Workload`, and return its worker on `device`.

    It sets the process's thread count and changes its `__main__`, so it is not for the run's own.
    """
    workload: Workload = pickle.loads(packed_workload)
    torch.set_num_threads(workload.threads)
    vars(sys.modules["__main__"]).update(workload.scripted)
    return replace(workload, device=device).worker()


def answer_or_error(worker: Worker, message: Message) -> Message | FedNASError:
    """Carry out the task in `message`, and return its answer, or its error in a picklable form.

    Pickling drops an error's traceback and cause, so they are attached as a note.
    """
    try:
        return worker.perform(message)
    except FedNASError as error:
        error_type = ClientError if isinstance(error, ClientError) else FedNASError
        copy = error_type(str(error))
        copy.add_note("In the worker:\n" + "".join(traceback.format_exception(error)))
        return copy


class Executor(Component):
    """The base of all executors. A subclass's fields are the `executor.*` settings."""

    workers: Count | None = None

    @abstractmethod
    def start(self, workload: Workload) -> AbstractContextManager[Execute]:
        """Start the workers for a workload. They live until the context ends, however it ends.

        Returns:
            A context whose value is a function that takes tasks, and yields their answers in order.
        """

    def reserves(self, device: torch.device) -> bool:
        """Tell whether the run's own process must keep off `device`, to leave it to the workers."""
        return has_exclusive_gpu(device)


def in_order(submit: Callable[..., Any], tasks: Iterable[Envelope], workers: int) -> Iterator[Any]:
    """Run tasks in parallel, and yield their results in the tasks' order.

    Only a few tasks for each worker are submitted ahead, to save memory.

    Args:
        submit: Starts one task, and returns a future of its result.
        tasks: The tasks, which are consumed lazily.
        workers: The number of workers that `submit` feeds.
    """
    tasks = iter(tasks)
    pending: deque[Any] = deque()
    try:
        while True:
            free_slots = OUTSTANDING_PER_WORKER * workers - len(pending)
            pending.extend(map(submit, islice(tasks, free_slots)))
            if not pending:
                return
            yield _wait_for(pending[0])
            pending.popleft()
    finally:
        for future in pending:
            future.cancel()


def _wait_for(future: Any) -> Any:
    """Return a future's result. It waits a second at a time, or Ctrl-C would fail on Windows."""
    while True:
        with suppress(TimeoutError):
            return future.result(timeout=1)


def workers_died(envelope: Envelope, workload: Workload) -> ClientError:
    """Make the error for a task (`envelope`) whose workers kept dying. It names the client."""
    client = workload.holdings.clients[envelope.site]
    task = parse_task(envelope.message.header)
    return ClientError(
        f"Client {client.id!r} failed in round {task.round}: its workers kept dying. "
        "The usual cause is too little memory: lower executor.workers or batch_size. "
        "executor=inline shows any other cause."
    )
