import subprocess
from unittest.mock import Mock

import pytest
import torch

from fednas.check import brief
from fednas.errors import FedNASError
from fednas.federation.executors import vetting
from fednas.federation.executors.devices import choose_device
from tests import pretend_gpu
from tests.runs import warnings_given

ONE_CASE = "DRIVER\nfrom fednas.check import cases\ncases.CASES = cases.CASES[:1]\n"
WRONG_GRADIENT = f"{ONE_CASE}from tests.check import faults\nfaults.wrong_gradient(setattr)\n"


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Sets up a pretend GPU, and gives the list of the checks that are started."""
    started, start = [], subprocess.run

    def counted(command, **options):
        started.append(command)
        return start(command, **options)

    def pretend(in_children="raise SystemExit", **options):
        pretend_gpu.everywhere(monkeypatch, tmp_path, in_children=in_children, **options)
        return started

    monkeypatch.setattr(vetting.subprocess, "run", counted)
    return pretend


def assert_refused(message):
    with warnings_given() as warnings:
        assert choose_device("auto") == torch.device("cpu")
    assert len(warnings) == 1
    with pytest.raises(FedNASError, match=rf"device=cuda:0 cannot be used.*{message}.*device=cpu"):
        choose_device("cuda:0")
    return warnings[0]


def test_a_pass_is_remembered_for_that_device_and_those_versions(gpu, monkeypatch, capsys):
    monkeypatch.setattr(brief, "CASES", brief.CASES[:1])
    brief.main("cpu")
    started = gpu(f"import os; os.write(1, {capsys.readouterr().out.encode()}); os._exit(0)")
    assert [str(choose_device(name)) for name in ("auto", "cuda:0")] == ["cuda", "cuda:0"]
    assert len(started) == 1
    gpu("import os; os._exit(3)")
    for change in [(torch, "__version__", "2.6.0"), (torch.cuda, "get_device_name", str)]:
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            assert "ended with code 3" in vetting.fault_of(torch.device("cuda:0"))
    assert choose_device("auto").type == "cuda"


def test_a_planted_wrong_gradient_keeps_runs_off_the_gpu(gpu):
    started = gpu(WRONG_GRADIENT)
    warning = assert_refused(r"'fedavg, derived' are off by \d\d%.*fednas check device=cuda:0")
    assert "Pretend GPU failed its check" in warning
    assert len(started) == 1


@pytest.mark.parametrize(
    ("program", "message", "checks"),
    [
        ("import os; os.abort()", "ended with code", 1),
        ("import os; os.write(2, b'out of memory'); os._exit(1)", "out of memory", 2),
        ("import time; time.sleep(600)", "gave no answer", 2),
    ],
    ids=["abort", "busy", "hang"],
)
def test_a_check_that_ends_badly_is_remembered_only_if_it_crashed(
    gpu, monkeypatch, program, message, checks
):
    monkeypatch.setattr(vetting, "TIMEOUT_SECONDS", 0.2 if "sleep" in program else 600)
    started = gpu(program)
    assert_refused(message)
    assert len(started) == checks


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (12, 0)])
def test_a_gpu_runs_its_own_generations_kernels_or_portable_ones(gpu, capability):
    gpu(capability=capability)
    vetting.remember(torch.device("cuda:0"), None)
    assert choose_device("auto").type == "cuda"


@pytest.mark.parametrize(
    ("capability", "advice"),
    [((7, 0), "sm_70.*an older CUDA"), ((6, 1), "sm_61.*an older CUDA"), ((12, 0), "newest CUDA")],
)
def test_a_gpu_without_kernels_is_told_what_to_install(gpu, monkeypatch, capability, advice):
    started = gpu(capability=capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_100"])
    assert_refused(f"no kernels for the Pretend GPU.*{advice}")
    assert not started


def test_an_old_driver_is_told_what_to_install(gpu, monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Go")

    gpu()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    assert_refused(r"too old \(found version 11040\)\. This torch needs an NVIDIA driver")


def test_a_cudnn_that_does_not_fit_is_explained(gpu, monkeypatch):
    gpu()
    monkeypatch.setattr(torch.backends.cudnn, "version", Mock(side_effect=RuntimeError("too old")))
    assert_refused("cuDNN does not load: too old. Install torch again")
