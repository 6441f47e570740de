"""Whole runs. Only the test of the command itself takes the device's check."""

import pytest
import torch

import fednas
from fednas.federation.executors import vetting
from tests import support
from tests.runs import Crash, tasks_performed

PERSONAL = "mode=personalized"
DERIVED = "model=derived", "genotype=DARTS_V2"
RUNS = {
    "global": ("retrain.drop_path=0.2", "retrain.ramp_drop_path=true", "retrain.auxiliary=true"),
    "personalized": (PERSONAL, "class_weights=true"),
    "retrain": ("mode=retrain", "genotype=FedNAS_V1"),
    "transfer": ("mode=transfer",),
    "partial": ("search=partial", "search.max_parameters=2500"),
    "sampled": ("search=sampled",),
    "private": (PERSONAL, "privacy=dp", "privacy.noise=0.01", "privacy.local_alpha=true"),
    "bfloat16": ("precision=bfloat16",),
    "resnet18": (PERSONAL, "baseline=fedavg", "model=resnet18"),
    "ditto": (PERSONAL, "baseline=ditto", *DERIVED),
    "local": (PERSONAL, "baseline=local"),
    "perfedavg": (PERSONAL, "baseline=perfedavg", "baseline.hessian_free=true"),
    "maml": (PERSONAL, "baseline=maml", *DERIVED),
    "scaffold": ("baseline=scaffold", "server=fedavgm", *DERIVED),
    "fedrep": (PERSONAL, "baseline=fedrep", "proximal=0.1", *DERIVED),
    "choices": (PERSONAL, "keep_local=[norms,head]", "optimizer=adamw", "lr=0.001"),
    "random": ("baseline=random",),
    "processes": ("baseline=random", "executor=processes", "executor.workers=2"),
    "dask": ("baseline=random", "executor=dask"),
}


@pytest.fixture(autouse=True)
def vetted(gpu):
    vetting.remember(gpu, None)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_follows_the_cpus(run, name):
    allocations = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    there = run(*RUNS[name], "device=auto", out="gpu")
    assert there.results["status"] == "finished"
    if name not in ("processes", "dask"):
        assert torch.cuda.memory_stats()["allocation.all.allocated"] > allocations
    here = run(*RUNS[name], "executor=inline", "precision=float32", "rounds=1", "retrain.rounds=1")
    assert there.metrics[0]["train_loss"] == pytest.approx(here.metrics[0]["train_loss"], rel=0.03)


def test_a_search_learns_digits(run):
    everything = "dataset.limit=null", "model.channels=8", "model.cells=3", "retrain.rounds=10"
    assert run("device=cuda", "batch_size=32", *everything).results["test_accuracy"] > 0.9


def test_a_broken_run_resumes_and_its_clients_models_come_back(run):
    with tasks_performed(crash_at=4), pytest.raises(Crash):
        run("device=cuda", PERSONAL)
    done = run("device=cuda", PERSONAL)
    client = done.results["clients"][0]
    model = fednas.load_model(done, client["id"])
    assert model.card.test_accuracy == pytest.approx(client["test_accuracy"], abs=0.15)


def test_a_dry_run(run, capsys):
    run("device=auto", "dry_run=true")
    assert "of its GPU" in capsys.readouterr().out


def test_the_command_checks_the_gpu_first(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDNAS_CACHE", str(tmp_path / "cache"))
    done = support.fednas(*support.tiny("device=auto", "baseline=fedavg", f"out={tmp_path / 'r'}"))
    assert done.returncode == 0, done.stderr
    assert "Checking that cuda:0" in done.stdout
    assert f"Device   cuda ({torch.cuda.get_device_name()}" in done.stdout
