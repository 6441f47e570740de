"""`executor=dask`: runs clients' tasks on Dask, in a local cluster or through a given scheduler.

Tasks are sent as bytes, so the scheduler needs neither torch nor FedNAS. A `Workload` holds what a
worker needs to play the simulated sites. An `Envelope` is one serialized task (a JSON header and a
payload of tensors) with the site that it is for.
"""

import logging
import multiprocessing
import pickle
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from itertools import count
from typing import Any

import torch
from pydantic import model_validator

from fednas.errors import FedNASError
from fednas.federation.channel import Envelope, Execute
from fednas.federation.cpu_time import add_worker_time
from fednas.federation.executors import base
from fednas.federation.executors.base import Executor, Workload
from fednas.federation.executors.devices import choose_device, find_device, worker_devices
from fednas.federation.executors.inline import Inline
from fednas.site.messages import Message
from fednas.site.worker import Worker

CONNECT_SECONDS = 30
LOCAL_SETTINGS = {
    "distributed.admin.large-graph-warning-threshold": "1TB",
    "distributed.admin.tick.limit": "1h",
    "distributed.worker.profile.enabled": False,
}

log = logging.getLogger(__name__)
_one_at_a_time = threading.Lock()  # tasks seed torch's generator, and a process has only one
_latest_worker: dict[bytes, Worker] = {}  # on a Dask worker: one entry, by the pickled workload


class Dask(Executor):
    """An executor on Dask distributed.

    Attributes:
        address: A running scheduler's. Without one, a cluster is started on this machine.
        device: The workers' device, if it is not the run's.
    """

    address: str | None = None
    device: str | None = None

    @model_validator(mode="after")
    def _require_installed(self) -> "Dask":
        """Refuse these settings if Dask distributed is not installed."""
        if find_spec("distributed") is None:
            raise ValueError('Dask is an optional install. Run: pip install "dask[distributed]"')
        return self

    @contextmanager
    def start(self, workload: Workload) -> Iterator[Execute]:
        """Connect to the cluster, and provide a function that takes tasks and yields their answers.

        Without an `address`, this first starts a local cluster, which ends with the context.
        """
        import dask

        with ExitStack() as stack:
            stack.enter_context(dask.config.set(LOCAL_SETTINGS))
            if self.address:
                address = self.address
                min_workers = self.workers or 1
                devices = [self.device or str(workload.device)]
            else:
                device = find_device(self.device) if self.device else workload.device
                devices = list(
                    map(str, worker_devices(device, self.workers or workload.max_workers()))
                )
                if not devices:  # no other process could use the GPU
                    yield stack.enter_context(Inline().start(replace(workload, device=device)))
                    return
                address = stack.enter_context(_local_cluster(len(devices)))
                min_workers = len(devices) if self.workers else 1
            dask_client = stack.enter_context(_connect(address))
            if len(dask_client.nthreads()) < min_workers:
                log.info("Waiting for %d Dask worker(s) to join %s.", min_workers, address)
                dask_client.wait_for_workers(min_workers)
            # Each worker fetches a future once. Scattered data would die with its worker.
            workload_future = dask_client.submit(bytes, workload.packed(), pure=False)
            yield partial(_execute, dask_client, workload, workload_future, devices)


def _execute(
    dask_client: Any,
    workload: Workload,
    workload_future: Any,
    devices: list[str],
    envelopes: Iterable[Envelope],
) -> Iterator[Message]:
    """Carry out tasks on the cluster, and yield their answers in order.

    Args:
        dask_client: The connection to the scheduler.
        workload: The run's workload, from which an error gets the name of a client.
        workload_future: A Dask future of the pickled workload, from which workers set up.
        devices: The names of the devices that the workers take in turn.
        envelopes: The tasks.
    """
    from distributed import KilledWorker

    # A round's tasks share their payload, which is then uploaded once.
    last_payload: bytes | None = None
    payload_future = None
    unanswered: list[Envelope] = []
    priorities = count(step=-1)

    def perform(*arguments: Any) -> bytes:
        # Local, so that it is pickled whole: the scheduler would import a global one.
        from fednas.federation.executors.dask import _perform

        return _perform(*arguments)

    def submit(envelope: Envelope) -> Any:
        nonlocal last_payload, payload_future
        header, payload = envelope.message
        if payload is not last_payload:
            last_payload = payload
            payload_future = dask_client.submit(bytes, payload, pure=False)
        unanswered.append(envelope)
        arguments = header, payload_future, workload_future, devices
        return dask_client.submit(perform, *arguments, pure=False, priority=next(priorities))

    try:
        for result in base.in_order(submit, envelopes, max(1, len(dask_client.nthreads()))):
            answer, cpu_seconds = pickle.loads(result)
            add_worker_time(cpu_seconds)
            if isinstance(answer, FedNASError):
                raise answer
            unanswered.pop(0)
            yield answer
    except KilledWorker:
        raise base.workers_died(unanswered[0], workload) from None
    except ImportError as error:
        raise FedNASError(
            f"A Dask worker cannot import what it needs ({error}). Install FedNAS there."
        ) from error
    except (CancelledError, OSError) as error:
        if isinstance(error, OSError) and dask_client.status == "running":
            raise
        raise FedNASError(
            "The Dask scheduler is gone. Start it again, and run the same command to continue."
        ) from error


def _perform(header: bytes, payload: bytes, packed_workload: bytes, devices: list[str]) -> bytes:
    """Carry out one task on a Dask worker, setting the worker up first if the run is new to it.

    Args:
        header: The task's JSON.
        payload: The task's tensors.
        packed_workload: The run's pickled `Workload`.
        devices: The names of the devices. A local cluster's workers, which are named by numbers,
            take them in turn, and any other worker takes the first.

    Returns:
        A pickled pair: the answer or a FedNASError, and the CPU seconds that the task took.
    """
    from distributed import get_worker

    name = get_worker().name
    with _one_at_a_time:
        try:
            if packed_workload not in _latest_worker:
                _latest_worker.clear()
                device = choose_device(devices[name % len(devices) if isinstance(name, int) else 0])
                _latest_worker[packed_workload] = _set_up_worker(packed_workload, device)
        except FedNASError as error:
            return pickle.dumps((error, 0.0))
        started = time.process_time()
        answer = base.answer_or_error(_latest_worker[packed_workload], Message(header, payload))
        return pickle.dumps((answer, time.process_time() - started))


def _set_up_worker(packed_workload: bytes, device: torch.device) -> Worker:
    """Make a worker on `device` from a pickled `Workload`, if this machine sees the run's files."""
    worker = base.worker_from(packed_workload, device)
    holdings = worker.holdings
    for path in filter(None, (holdings.pixels.path, holdings.run, holdings.weights)):
        if not path.exists():
            raise FedNASError(
                f"A Dask worker cannot see {path}. Put FEDNAS_CACHE, out and any pretrained "
                "weights in folders that all machines share."
            )
    return worker


def _connect(address: str) -> Any:
    """Return a Dask client of the scheduler at that address, or raise an error with the cause."""
    from distributed import Client

    try:
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise FedNASError(
            f"Cannot reach a Dask scheduler at {address}: {error}. Check executor.address."
        ) from error


@contextmanager
def _local_cluster(size: int) -> Iterator[str]:
    """Run a cluster of `size` worker processes on loopback, and provide its scheduler's address."""
    from distributed import LocalCluster

    options = {
        "n_workers": size,
        "threads_per_worker": 1,
        "processes": True,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",  # Dask opens this port even without a dashboard
        "scheduler_kwargs": {"dashboard": False},
        "memory_limit": 0,  # it would count the memory-mapped images, and pause the worker
        "silence_logs": logging.CRITICAL,
    }
    with _plain_spawning(), LocalCluster(**options) as cluster:
        yield cluster.scheduler_address


@contextmanager
def _plain_spawning() -> Iterator[None]:
    """Within this context, have `multiprocessing` spawn processes without the user's script.

    New processes would otherwise run that script again, or ask for joblib's start method.
    """
    main = sys.modules["__main__"]
    old_spec = getattr(main, "__spec__", None)
    old_method = multiprocessing.get_start_method(allow_none=True)
    main.__spec__ = ModuleSpec("__main__", None)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        yield
    finally:
        main.__spec__ = old_spec
        multiprocessing.set_start_method(old_method, force=True)
