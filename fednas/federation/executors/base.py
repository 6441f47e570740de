"""What an executor is given, what it must provide, and what all parallel ones share."""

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
from fednas.site.drivers import each_of
from fednas.site.messages import TASK_TYPES, Message, Task, parse_task
from fednas.site.storage import Holdings
from fednas.site.worker import Worker

OUTSTANDING_PER_WORKER = 2


@dataclass(frozen=True)
class Workload:
    """What sets up the sites of a simulation. It reaches a worker once, and no task holds it."""

    holdings: Holdings
    device: torch.device
    threads: int  # for each client
    tasks_per_round: int
    seconds: float = 0.0  # that one worker would take, where that has been estimated
    kernel_threads: int = 1  # for each client's fused kernels, where `threads` is fewer
    scripted: dict[str, Any] = field(default_factory=dict)  # code that no worker could import
    # Unpickling these imports their modules, after which a worker knows every kind of task.
    task_types: tuple[type[Task], ...] = field(default_factory=lambda: tuple(TASK_TYPES.values()))

    def room(self) -> int:
        return room(self.device, self.threads, self.tasks_per_round)

    def worker(self) -> Worker:
        return Worker(self.holdings, self.device, self.kernel_threads)

    def packed(self) -> bytes:
        try:
            return cloudpickle.dumps(self)
        except (pickle.PicklingError, TypeError) as error:
            raise FedNASError(
                f"The learner or the model cannot be sent to a worker ({error}). "
                "Move it into a module of its own, or use executor=inline."
            ) from error


def room(device: torch.device, threads: int, tasks_per_round: int) -> int:
    """How many workers can be busy at once: one for each core or GPU of this job's share."""
    places = resources.cores() // threads if device.type == "cpu" else len(each_of(device))
    return max(1, min(places // resources.parallel_jobs(), tasks_per_round))


def worker_from(packed: bytes, device: torch.device) -> Worker:
    """In another process than the run's."""
    workload: Workload = pickle.loads(packed)
    torch.set_num_threads(workload.threads)
    vars(sys.modules["__main__"]).update(workload.scripted)
    return replace(workload, device=device).worker()


def answer_or_error(worker: Worker, message: Message) -> Message | FedNASError:
    """Pickling drops an error's traceback and cause, so they go along as a note."""
    try:
        return worker.perform(message)
    except FedNASError as error:
        copy = (ClientError if isinstance(error, ClientError) else FedNASError)(str(error))
        copy.add_note("In the worker:\n" + "".join(traceback.format_exception(error)))
        return copy


class Executor(Component):
    """Its fields are the `executor.*` keys."""

    workers: Count | None = None

    @abstractmethod
    def start(self, workload: Workload) -> AbstractContextManager[Execute]:
        """Workers live until the context ends, however it ends."""

    def reserves(self, device: torch.device) -> bool:
        """Tell whether the run's own process must keep off `device`, to leave it to the workers."""
        return has_exclusive_gpu(device)


def in_order(submit: Callable[..., Any], tasks: Iterable[Envelope], workers: int) -> Iterator[Any]:
    """The results of the futures that `submit` gives. Few are asked for ahead, to save memory."""
    tasks = iter(tasks)
    pending: deque[Any] = deque()
    try:
        while True:
            free = OUTSTANDING_PER_WORKER * workers - len(pending)
            pending.extend(map(submit, islice(tasks, free)))
            if not pending:
                return
            yield _awaited(pending[0])
            pending.popleft()
    finally:
        for future in pending:
            future.cancel()


def _awaited(future: Any) -> Any:
    while True:
        with suppress(TimeoutError):  # on Windows, Ctrl-C cannot end a wait
            return future.result(timeout=1)


def workers_died(envelope: Envelope, workload: Workload) -> ClientError:
    client = workload.holdings.clients[envelope.site]
    task = parse_task(envelope.message.header)
    return ClientError(
        f"Client {client.id!r} failed in round {task.round}: its workers kept dying. "
        "The usual cause is too little memory: lower executor.workers or batch_size. "
        "executor=inline shows any other cause."
    )
