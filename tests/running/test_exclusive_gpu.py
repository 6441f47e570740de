"""GPUs in EXCLUSIVE_PROCESS mode, which the pretend driver gives to the first process that asks."""

import os
from unittest.mock import Mock

import pytest
import torch

from fednas.check import brief
from fednas.data.digits import Digits
from fednas.data.reader import Forecast
from fednas.federation.executors import auto, dask, devices, processes, resources, vetting
from fednas.running import preview
from tests import pretend_gpu
from tests.check import faults
from tests.running.test_pretend_gpu import outcome
from tests.runs import FEDAVG, Crash

FIRST = torch.device("cuda:0")


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    """Checked GPUs on a large machine, where every run is forecast, timed and found to be long."""

    def pretend(count, exclusive):
        calls = pretend_gpu.everywhere(monkeypatch, tmp_path, count, exclusive=exclusive)
        vetting.remember(FIRST, None)
        return calls

    monkeypatch.setattr(Digits, "forecast", lambda _: Forecast(60, 3, 10, 1, 1))
    monkeypatch.setattr(preview, "MIN_PIXELS_TO_TIME", 0)
    monkeypatch.setattr("fednas.running.estimate._extrapolate", lambda *_: 60.0)
    monkeypatch.setattr(resources, "cores", lambda: 8)
    return pretend


def test_a_worker_finds_its_gpu_free_and_keeps_its_memory(finished, run, gpus):
    calls = gpus(1, exclusive=(0,))
    done = run(*FEDAVG, "device=auto", "executor=processes", "executor.workers=3")
    assert pretend_gpu.holders(0) == []  # the worker has ended, and this process never took it
    assert set(calls()) == {"set_device 0"}
    assert outcome(done) == outcome(finished(*FEDAVG))


@pytest.mark.parametrize("workers", ["null", 3])
def test_auto_keeps_a_single_gpu_in_this_process(finished, run, gpus, monkeypatch, capsys, workers):
    gpus(1, exclusive=(0,))
    monkeypatch.setattr(processes, "_Process", Mock(side_effect=Crash))
    monkeypatch.setattr(auto, "Pool", Mock(side_effect=Crash))
    done = run(*FEDAVG, "device=auto", "executor=auto", f"executor.workers={workers}")
    assert pretend_gpu.holders(0) == [os.getpid()]
    assert "Time     about" in capsys.readouterr().out
    assert outcome(done) == outcome(finished(*FEDAVG))


@pytest.mark.parametrize("executor", ["auto", "processes"])
def test_each_of_several_gpus_gets_one_worker(run, gpus, monkeypatch, executor):
    gpus(2, exclusive=(0, 1))
    monkeypatch.setattr(processes, "_Process", started := Mock())
    monkeypatch.setattr(processes.Pool, "execute", Mock(side_effect=Crash))
    with pytest.raises(Crash):
        run(*FEDAVG, "device=auto", f"executor={executor}", "executor.workers=3")
    assert [str(call.args[0]) for call in started.call_args_list] == ["cuda:0", "cuda:1"]
    assert pretend_gpu.holders(0) == pretend_gpu.holders(1) == []


def test_a_local_dask_cluster_gets_one_worker_for_each_gpu(run, gpus, monkeypatch):
    pytest.importorskip("distributed")
    gpus(2, exclusive=(0, 1))
    monkeypatch.setattr(dask, "_local_cluster", cluster := Mock(side_effect=Crash))
    with pytest.raises(Crash):
        run(*FEDAVG, "device=auto", "executor=dask", "executor.workers=3")
    cluster.assert_called_once_with(2)
    assert pretend_gpu.holders(0) == []


@pytest.mark.parametrize(
    ("exclusive", "held", "dealt"),
    [((), True, "01010"), ((0,), False, "01111"), ((0,), True, "11111"), ((0, 1), True, "1")],
)
def test_workers_keep_off_a_gpu_that_is_taken(gpus, exclusive, held, dealt):
    gpus(2, exclusive)
    if held:
        torch.zeros(1).to(FIRST)
    assert (
        "".join(str(gpu.index) for gpu in devices.worker_devices(torch.device("cuda"), 5)) == dealt
    )


@pytest.mark.parametrize("executor", ["processes", "dask"])
def test_clients_run_here_if_an_earlier_run_has_taken_the_gpu(
    finished, run, gpus, warnings, executor
):
    if executor == "dask":
        pytest.importorskip("distributed")
    gpus(1, exclusive=(0,))
    torch.zeros(1).to(FIRST)
    done = run(*FEDAVG, "device=auto", f"executor={executor}")
    assert any("Clients run here" in warning for warning in warnings)
    assert outcome(done) == outcome(finished(*FEDAVG))


@pytest.mark.parametrize("faulty", [False, True])
def test_a_gpu_that_this_process_holds_is_checked_here(monkeypatch, tmp_path, faulty):
    pretend_gpu.everywhere(monkeypatch, tmp_path, in_children="raise SystemExit", exclusive=(0,))
    monkeypatch.setattr(brief, "CASES", [case for case in brief.CASES if "AdamW" in case.name])
    if faulty:
        faults.wrong_scores(monkeypatch.setattr)
    torch.zeros(1).to(FIRST)
    assert devices.choose_device("auto").type == ("cpu" if faulty else "cuda")
