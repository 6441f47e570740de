import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from fednas.errors import ClientError, FedNASError
from fednas.federation.executors import dask as dask_executor
from tests import support
from tests.federation.executors import misbehaving
from tests.federation.executors.misbehaving import alive, trainers
from tests.federation.executors.tasks import WORKLOAD, tasks_of

distributed = pytest.importorskip("distributed")


SCHEDULER = """
import asyncio, sys
sys.modules.update(fednas=None, torch=None)  # as on a machine that has only Dask
from distributed import Scheduler

async def serve():
    places = {"host": "127.0.0.1", "port": 0, "dashboard_address": "127.0.0.1:0"}
    async with Scheduler(dashboard=False, **places) as scheduler:
        print(scheduler.address, flush=True)
        await scheduler.finished()

asyncio.run(serve())
"""
LOOPBACK = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


@contextmanager
def started(*arguments, **keywords):
    with subprocess.Popen([sys.executable, *arguments], text=True, **keywords) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def scheduler():
    with started("-c", SCHEDULER, stdout=subprocess.PIPE) as process:
        yield process, process.stdout.readline().strip()


@pytest.fixture(scope="module")
def address():
    with scheduler() as (_, address):
        worker = "-m", "dask", "worker", address, "--nthreads=1", "--no-nanny", *LOOPBACK
        with started(*worker, cwd=support.REPOSITORY):
            yield address


def listening(process):
    return {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}


def test_a_local_cluster_stays_on_loopback_and_outlives_a_killed_worker(run, tmp_path, monkeypatch):
    hosts, connect = set(), dask_executor._connected

    def watched(address):
        family = [each for each in psutil.Process().children() if alive(each.pid)]
        family.append(psutil.Process())
        hosts.update(*map(listening, family))
        return connect(address)

    monkeypatch.setattr(dask_executor, "_connected", watched)
    deed = misbehaving.overrides(tmp_path, "die")
    broken = run(*deed, "executor=dask", "executor.workers=1", out="a")
    assert hosts == {"127.0.0.1"}
    assert len(trainers(tmp_path) - {os.getpid()}) == 2
    assert not any(map(alive, trainers(tmp_path)))
    whole = run("baseline=fedavg", out="b")
    assert broken.results["state_sha256"] == whole.results["state_sha256"]


def test_a_scheduler_gives_the_bits_of_one_process(run, address):
    ditto = "mode=personalized", "baseline=ditto", "clients_per_round=2"
    ditto += "server=fedadam", "keep_local=[head]", "proximal=0.1", "client_dropout=0.2"
    inline = run(*ditto, out="a")
    remote = run(*ditto, "executor=dask", f"executor.address={address}", out="b")
    assert remote.results["state_sha256"] == inline.results["state_sha256"]
    assert remote.metrics == inline.metrics


def test_an_error_names_the_client(run, address, tmp_path):
    deed = misbehaving.overrides(tmp_path, "raise")
    with pytest.raises(ClientError, match=r"'1' failed in round 2: ValueError: no such luck"):
        run(*deed, "executor=dask", f"executor.address={address}")


def test_a_lost_scheduler_is_explained(monkeypatch):
    monkeypatch.setattr(distributed.Client, "wait_for_workers", lambda *_: None)
    monkeypatch.setattr(dask_executor, "CONNECT_SECONDS", 5)

    def tasks(process):
        yield from tasks_of("baseline=fedavg")[:1]
        process.kill()

    with (
        scheduler() as (process, address),
        pytest.raises(FedNASError, match="scheduler is gone"),
        dask_executor.Dask(address=address).start(WORKLOAD) as execute,
    ):
        list(execute(tasks(process)))


def test_a_scheduler_that_is_not_there_is_explained(run, monkeypatch):
    monkeypatch.setattr(dask_executor, "CONNECT_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(FedNASError, match=r"Cannot reach.*executor\.address"):
            run("executor=dask", f"executor.address=tcp://127.0.0.1:{unused.getsockname()[1]}")


def test_a_missing_install_is_refused_before_any_work(run, monkeypatch, tmp_path):
    monkeypatch.setattr(dask_executor, "find_spec", lambda _: None)
    with pytest.raises(FedNASError, match="pip install"):
        run("executor=dask")
    assert not (tmp_path / "run").exists()
