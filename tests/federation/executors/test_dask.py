import os
import socket

import psutil
import pytest

from fednas.errors import ClientError, FedNASError
from fednas.federation.executors import dask as dask_executor
from tests.federation.executors import misbehaving
from tests.federation.executors.misbehaving import alive, trainers

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def address():
    with dask_executor._local_cluster(1) as address:
        yield address


def test_a_killed_worker_of_a_local_cluster_changes_nothing(run, tmp_path):
    deed = misbehaving.overrides(tmp_path, "die")
    broken = run(*deed, "executor=dask", "executor.workers=1", out="a")
    assert len(trainers(tmp_path) - {os.getpid()}) == 2
    assert not any(map(alive, trainers(tmp_path)))
    whole = run("baseline=fedavg", out="b")
    assert broken.results["state_sha256"] == whole.results["state_sha256"]


def test_a_scheduler_gives_the_bits_of_one_process(run, address):
    ditto = "mode=personalized", "baseline=ditto", "clients_per_round=2"
    inline = run(*ditto, out="a")
    remote = run(*ditto, "executor=dask", f"executor.address={address}", out="b")
    assert remote.results["state_sha256"] == inline.results["state_sha256"]
    assert remote.metrics == inline.metrics


def test_an_error_names_the_client(run, address, tmp_path):
    deed = misbehaving.overrides(tmp_path, "raise")
    with pytest.raises(ClientError, match=r"'1' failed in round 2: ValueError: no such luck"):
        run(*deed, "executor=dask", f"executor.address={address}")


def test_a_local_cluster_listens_on_loopback_alone(address):
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [each for one in family if alive(one.pid) for each in one.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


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
