"""Clients on Dask distributed: a cluster on this machine, or a scheduler's.

Tasks travel as bytes, so the scheduler needs neither torch nor FedNAS.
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

from pydantic import model_validator

from fednas.errors import FedNASError
from fednas.federation.channel import Envelope, Execute
from fednas.federation.cpu_time import count_worker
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
_latest: dict[bytes, Worker] = {}  # on a Dask worker, by the run's packed workload


class Dask(Executor):
    address: str | None = None
    device: str | None = None

    @model_validator(mode="after")
    def _installed(self) -> "Dask":
        if find_spec("distributed") is None:
            raise ValueError('Dask is an optional install. Run: pip install "dask[distributed]"')
        return self

    @contextmanager
    def start(self, workload: Workload) -> Iterator[Execute]:
        import dask

        with ExitStack() as stack:
            stack.enter_context(dask.config.set(LOCAL_SETTINGS))
            if self.address:
                address, wanted = self.address, self.workers or 1
                devices = [self.device or str(workload.device)]
            else:
                device = find_device(self.device) if self.device else workload.device
                devices = list(map(str, worker_devices(device, self.workers or workload.room())))
                if not devices:
                    yield stack.enter_context(Inline().start(replace(workload, device=device)))
                    return
                address = stack.enter_context(_local_cluster(len(devices)))
                wanted = len(devices) if self.workers else 1
            client = stack.enter_context(_connected(address))
            if len(client.nthreads()) < wanted:
                log.info("Waiting for %d Dask worker(s) to join %s.", wanted, address)
                client.wait_for_workers(wanted)
            # Each worker fetches a future once. Scattered data would die with its worker.
            setup = client.submit(bytes, workload.packed(), pure=False)
            yield partial(_execute, client, workload, (setup, devices))


def _execute(
    client: Any, workload: Workload, setup: tuple[Any, ...], envelopes: Iterable[Envelope]
) -> Iterator[Message]:
    from distributed import KilledWorker

    sent: tuple[Any, Any] = None, None  # the latest payload, and its future
    unanswered: list[Envelope] = []
    priorities = count(step=-1)

    def perform(*arguments: Any) -> bytes:
        # Local, so that it is pickled whole: the scheduler would import a global one.
        from fednas.federation.executors.dask import _perform

        return _perform(*arguments)

    def submit(envelope: Envelope) -> Any:
        nonlocal sent
        header, payload = envelope.message
        if payload is not sent[0]:
            sent = payload, client.submit(bytes, payload, pure=False)
        unanswered.append(envelope)
        arguments = header, sent[1], *setup
        return client.submit(perform, *arguments, pure=False, priority=next(priorities))

    try:
        for result in base.in_order(submit, envelopes, max(1, len(client.nthreads()))):
            answer, cpu_seconds = pickle.loads(result)
            count_worker(cpu_seconds)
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
        if isinstance(error, OSError) and client.status == "running":
            raise
        raise FedNASError(
            "The Dask scheduler is gone. Start it again, and run the same command to continue."
        ) from error


def _perform(header: bytes, payload: bytes, setup: bytes, devices: list[str]) -> bytes:
    """Runs on a Dask worker. Those of a local cluster are named by numbers."""
    from distributed import get_worker

    name = get_worker().name
    with _one_at_a_time:
        try:
            if setup not in _latest:
                _latest.clear()
                device = choose_device(devices[name % len(devices) if isinstance(name, int) else 0])
                _latest[setup] = _seeing_its_files(base.worker_from(setup, device))
        except FedNASError as error:
            return pickle.dumps((error, 0.0))
        started = time.process_time()
        answer = base.answer_or_error(_latest[setup], Message(header, payload))
        return pickle.dumps((answer, time.process_time() - started))


def _seeing_its_files(worker: Worker) -> Worker:
    holdings = worker.holdings
    for path in filter(None, (holdings.pixels.path, holdings.run, holdings.weights)):
        if not path.exists():
            raise FedNASError(
                f"A Dask worker cannot see {path}. Put FEDNAS_CACHE, out and any pretrained "
                "weights in folders that all machines share."
            )
    return worker


def _connected(address: str) -> Any:
    from distributed import Client

    try:
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise FedNASError(
            f"Cannot reach a Dask scheduler at {address}: {error}. Check executor.address."
        ) from error


@contextmanager
def _local_cluster(size: int) -> Iterator[str]:
    from distributed import LocalCluster

    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",  # Dask opens this port even without a dashboard
        "scheduler_kwargs": {"dashboard": False},
        "memory_limit": 0,  # it would count the memory-mapped images, and pause the worker
        "silence_logs": logging.CRITICAL,
    }
    workers = {"n_workers": size, "threads_per_worker": 1, "processes": True}
    with _plain_spawning(), LocalCluster(**workers, **options) as cluster:
        yield cluster.scheduler_address


@contextmanager
def _plain_spawning() -> Iterator[None]:
    """Keep new processes from running the user's script again, or asking for joblib's method."""
    main, method = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
    spec, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        yield
    finally:
        main.__spec__ = spec
        multiprocessing.set_start_method(method, force=True)
