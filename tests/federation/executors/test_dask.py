import os
import socket
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import psutil
import pytest

from fednas.errors import ClientError, FedNASError
from fednas.federation.channel import Channel
from fednas.federation.executors import dask as dask_executor
from fednas.learners.ditto import Ditto
from tests.federation.bench import SMALL_NETWORK, Bench
from tests.federation.executors import misbehaving, workers
from tests.federation.executors.misbehaving import alive, trainers, wait_until
from tests.runs import contents, outcome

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
DYING = f"""
import os, sys, types
sys.modules["{dask_executor.__name__}"] = types.SimpleNamespace(_perform=lambda *_: os._exit(9))
"""  # in its first task, and so before it has spent seconds on imports


@contextmanager
def scheduler():
    command = sys.executable, "-c", SCHEDULER
    with subprocess.Popen(command, text=True, stdout=subprocess.PIPE) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def listening(process):
    return {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}


def test_a_cluster(run, tmp_path, monkeypatch, subtests):
    """One test, so that one cluster serves however the tests are dealt out."""
    inline = run(*SMALL_NETWORK, out="inline")
    with dask_executor._local_cluster(1) as address:
        remote = "executor=dask", f"executor.address={address}"
        with subtests.test("it stays on loopback"):
            family = [each for each in psutil.Process().children() if alive(each.pid)]
            assert set().union(*map(listening, [*family, psutil.Process()])) == {"127.0.0.1"}

        with subtests.test("a run's own outlives a killed worker"), monkeypatch.context() as patch:
            patch.setattr(dask_executor, "_local_cluster", lambda _: nullcontext(address))
            with dask_executor._connect(address) as client:
                (doomed,) = client.run(exec, DYING, {}).keys()
                broken = run(*SMALL_NETWORK, "executor=dask", out="broken")
                assert doomed not in client.nthreads()
            assert broken.results["state_sha256"] == inline.results["state_sha256"]

        with subtests.test("a script's learner gives the bits and files of one process"):
            ditto = *SMALL_NETWORK, "mode=personalized", workers.in_script(monkeypatch, Ditto)
            ditto += "clients_per_round=2", "server=fedadam", "keep_local=[head]"
            ditto += "proximal=0.1", "client_dropout=0.2"
            workers.stop_own_cpu_clock(monkeypatch)
            here, there = run(*ditto, out="here"), run(*ditto, *remote, out="there")
            assert outcome(there) == outcome(here)
            assert there.results["cpu_seconds"] > here.results["cpu_seconds"] == 0
            assert contents(there.folder / "sites") == contents(here.folder / "sites") != {}

        with (
            subtests.test("an error names the client"),
            pytest.raises(ClientError, match=r"'1' failed in round 2: ValueError: no such luck"),
        ):
            run(*SMALL_NETWORK, *misbehaving.overrides(tmp_path, "raise"), *remote)

        with subtests.test("a folder that workers cannot see is explained"):
            bench = Bench(tmp_path / "elsewhere", *SMALL_NETWORK)
            workload = replace(workers.workload(), holdings=bench.worker.holdings)
            with (
                dask_executor.Dask(address=address).start(workload) as execute,
                pytest.raises(FedNASError, match=r"cannot see .*elsewhere.*all machines share"),
            ):
                list(Channel(execute, bench.roster).ask(bench.trainings()))
    (worker,) = trainers(tmp_path)
    assert worker != os.getpid()
    assert not alive(worker)


def test_a_scheduler_takes_tasks_without_fednas_and_its_loss_is_explained(monkeypatch, tmp_path):
    monkeypatch.setattr(distributed.Client, "wait_for_workers", lambda *_: None)
    monkeypatch.setattr(dask_executor, "CONNECT_SECONDS", 5)
    bench = Bench(tmp_path, *SMALL_NETWORK)

    def requests(process, address):
        yield bench.trainings()[0]
        with dask_executor._connect(address) as client:  # the setup, the payload and the task
            wait_until(lambda: len(client.who_has()) == 3, seconds=60)
        process.kill()

    with (
        scheduler() as (process, address),
        pytest.raises(FedNASError, match="scheduler is gone"),
        dask_executor.Dask(address=address).start(workers.workload()) as execute,
    ):
        list(Channel(execute, bench.roster).ask(requests(process, address)))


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
