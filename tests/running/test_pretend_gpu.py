"""The real Lightning, through every path that takes a GPU."""

import os
import shutil
from unittest.mock import Mock

import pytest
import torch

import fednas
from fednas.federation.executors import devices, processes
from fednas.planning.simulation import Simulation
from tests import pretend_gpu, runs, support
from tests.runs import FEDAVG, SMALL_SEARCH, warnings_given


def outcome(run):
    """As `runs.outcome`, less the name of the device, in which these runs are meant to differ."""
    results, metrics = runs.outcome(run)
    return results | {"device": None}, metrics


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    def pretend(count):
        monkeypatch.setattr(devices, "fault_of", lambda device: None)
        return pretend_gpu.everywhere(monkeypatch, tmp_path, count)

    return pretend


@pytest.mark.parametrize(
    ("count", "overrides", "used"),
    [
        (1, ["device=auto", "executor=auto"], {0}),
        (2, ["device=cuda", "executor=inline"], {0}),
        (2, ["device=cuda:1", "executor=auto"], {1}),
    ],
)
def test_a_run_takes_its_gpus_and_keeps_their_memory(run, finished, gpus, count, overrides, used):
    expected, environment = outcome(finished(*FEDAVG)), set(os.environ)
    calls = gpus(count)
    done = run(*FEDAVG, *overrides)
    assert (outcome(done), done.results["device"]) == (expected, "cuda")
    assert set(calls()) == {f"set_device {index}" for index in used}
    assert "CUDA_DEVICE_ORDER" not in set(os.environ) - environment


def test_a_bare_cuda_deals_workers_out_over_all_gpus(gpus, monkeypatch, tmp_path):
    gpus(2)
    monkeypatch.setattr(processes, "_Process", started := Mock())
    sites = Simulation(support.settings("executor=processes"))
    with sites.start(tmp_path, devices.choose_device("auto"), 5, 0):
        assert [str(call.args[0]) for call in started.call_args_list] == ["cuda:0", "cuda:1"]


def test_a_dask_worker_takes_a_gpu_that_the_run_lacks(run, finished, gpus):
    pytest.importorskip("distributed")
    from fednas.federation.executors import vetting

    expected, calls = outcome(finished(*FEDAVG)), gpus(1)
    vetting.remember(torch.device("cuda"), None)
    on_worker = "executor=dask", "executor.workers=1", "executor.device=cuda"
    assert outcome(run(*FEDAVG, *on_worker)) == expected
    assert set(calls()) == {"set_device 0"}


def test_a_dry_run_times_the_gpu(run, gpus, capsys):
    calls = gpus(1)
    run(*FEDAVG, "device=auto", "dry_run=true")
    assert "set_device 0" in calls()
    assert "1.07 GB of its GPU" in capsys.readouterr().out


def test_a_clients_model_is_rebuilt_on_the_gpu_that_scored_it(run, gpus):
    calls = gpus(1)
    done = run(*SMALL_SEARCH, "mode=personalized", "rounds=1", "device=auto")
    shutil.rmtree(done.folder / "sites")
    before, client = len(calls()), done.results["clients"][1]
    with warnings_given() as warnings:
        model = fednas.load_model(done, client["id"])
    assert (model.card.test_accuracy, warnings) == (client["test_accuracy"], [])
    assert calls()[before:] == ["set_device 0"]
