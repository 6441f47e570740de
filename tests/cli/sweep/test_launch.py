import os
import sys
from types import SimpleNamespace

import hydra
import pytest

from fednas import config
from fednas.cli import main
from fednas.running import experiment
from fednas.stopping import Stopped
from fednas.store.stored import StoredRun
from tests import support
from tests.federation.executors import misbehaving

PRESET = """
# @package _global_
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      lr: 0.01,0.02
      seed: 0,1
"""


def test_a_grown_sweep_keeps_its_finished_jobs(sweep, jobs, run, tmp_path):
    assert sweep("lr=0.01,0.1", "seed=0") == 0
    first = jobs()
    assert set(first) == {"lr=0.01", "lr=0.1"}
    assert sweep("seed=0,1", "lr=1e-1,1e-2") == 0
    assert jobs().items() > first.items()
    assert jobs().keys() - first == {"seed=1,lr=0.01", "seed=1,lr=0.1"}
    alone = run("baseline=fedavg", "dataset.limit=60", "partition=iid", "lr=0.01", "seed=1")
    last = StoredRun(tmp_path / "sweep" / "seed=1,lr=0.01")
    assert last.results["state_sha256"] == alone.results["state_sha256"]


def test_a_diverged_job_is_a_result_and_a_failed_one_an_error(sweep, jobs, capsys):
    assert sweep("lr=1e30,0.1") == 0
    assert "1 diverged, 1 finished" in capsys.readouterr().out
    assert sweep("lr=-1,0.2") == 1
    assert "Failed: lr=-1: lr=-1: should be greater than 0" in capsys.readouterr().err
    assert set(jobs()) == {"lr=1e+30", "lr=0.1", "lr=0.2"}
    assert sweep("lr=1e30") == 1
    assert "Every job diverged" in capsys.readouterr().err


def test_ctrl_c_ends_the_whole_sweep_which_then_resumes(sweep, jobs, tmp_path, capsys):
    interrupted = *misbehaving.overrides(tmp_path, "SIGINT"), "seed=0,1"
    assert sweep(*interrupted) == 130
    assert not (tmp_path / "sweep" / "seed=1").exists()
    assert sweep(*interrupted) == 0
    assert "after round 1 of 2" in capsys.readouterr().out
    assert set(jobs()) == {"seed=0", "seed=1"}


def test_a_changed_constant_overwrites_nothing(sweep, jobs, capsys):
    assert sweep("seed=choice(0)", "rounds=1") == 0
    before = jobs()
    assert sweep("seed=choice(0)", "rounds=1", "batch_size=8") == 1
    assert "batch_size was 16, and is now 8" in capsys.readouterr().err
    assert jobs() == before


@pytest.fixture
def calls(monkeypatch):
    """Stands in for training and for the report, and lists what each was asked."""
    calls = SimpleNamespace(runs=[], groups=[], reports=[])

    def run_experiment(settings):
        calls.runs.append(settings)
        calls.groups.append(os.environ["WANDB_RUN_GROUP"])
        return SimpleNamespace(
            results={"status": "diverged" if settings.seed else "finished"} | ROW
        )

    report = SimpleNamespace(after_sweep=lambda *arguments: calls.reports.append(arguments))
    monkeypatch.delenv("WANDB_RUN_GROUP", raising=False)
    monkeypatch.setattr(experiment, "run_experiment", run_experiment)
    monkeypatch.setitem(sys.modules, "fednas.cli.report", report)
    return calls


ROW = {"rounds": 1, "val_accuracy": 0.5, "test_accuracy": 0.5}


@pytest.mark.parametrize(
    ("seeds", "overrides", "own_reports", "sweep_reports"),
    [
        ("0,1", [], False, 1),
        ("0", ["report=true"], True, 1),
        ("0", ["report=false"], False, 0),
        ("0", ["dry_run=true"], False, 0),
    ],
)
def test_the_sweep_writes_the_report(calls, tmp_path, seeds, overrides, own_reports, sweep_reports):
    out = tmp_path / "X-rays (2024), ${day}"
    assert main(["-m", f"seed=choice({seeds})", "logger=none", f"out={out}", *overrides]) == 0
    folders = [str(out / f"seed={seed}") for seed in seeds.split(",")]
    assert [each.report for each in calls.runs] == [own_reports] * len(folders)
    assert [each.out for each in calls.runs] == folders
    assert calls.reports == [(out, False)] * sweep_reports
    assert calls.groups == [out.name] * len(folders)
    assert "WANDB_RUN_GROUP" not in os.environ


def test_the_command_line_replaces_a_presets_axis(calls, tmp_path, monkeypatch):
    (tmp_path / "grid.yaml").write_text(PRESET)
    monkeypatch.setattr(config, "EXPERIMENTS", tmp_path)
    monkeypatch.chdir(tmp_path)
    assert main(["experiment=grid", "seed=0"]) == 0
    assert main(["experiment=grid", "lr=0.3", "seed=0,7"]) == 0
    (folder,) = (tmp_path / "runs").iterdir()
    names = ["lr=0.01,seed=0", "lr=0.02,seed=0", "lr=0.3,seed=0", "lr=0.3,seed=7"]
    assert [tmp_path / each.out for each in calls.runs] == [folder / name for name in names]
    assert [(each.lr, each.seed) for each in calls.runs][-1] == (0.3, 7)


def test_a_single_runs_folder_is_refused(sweep, tmp_path, capsys):
    support.run(tmp_path / "sweep", "baseline=fedavg", "rounds=1")
    assert sweep("seed=0,1") == 1
    assert "holds a single run" in capsys.readouterr().err
    assert not (tmp_path / "sweep" / "multirun.yaml").exists()


def test_a_single_runs_error_is_all_that_it_prints(capsys):
    assert main(["lr=-1"]) == 1
    assert capsys.readouterr().err == "Error: lr=-1: should be greater than 0.\n"


def test_a_learner_in_the_working_folder_is_found(calls, tmp_path, monkeypatch):
    source = "from fednas.learners.supervised import Learner\nclass Own(Learner): pass\n"
    (tmp_path / "beside_me.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    assert main(["-m", "baseline=fedavg", "baseline._target_=beside_me.Own"]) == 0
    assert calls.runs[0].baseline.learner_class.__name__ == "Own"


def test_a_sweep_tells_its_size_before_any_job_is_composed(monkeypatch, tmp_path, capsys):
    def stop(*_, **__):
        raise Stopped(2)

    monkeypatch.setattr(hydra, "main", stop)
    assert main(["-m", "baseline=fedavg,random", "seed=range(100)", f"out={tmp_path}"]) == 130
    assert capsys.readouterr().out.startswith("A sweep of 200 jobs")


def test_a_wrong_choice_in_a_late_job_is_refused_before_the_first(calls, tmp_path, capsys):
    assert main(["-m", "baseline=fedavg,dito", "seed=range(2)", f"out={tmp_path}"]) == 1
    assert "There is no baseline=dito" in capsys.readouterr().err
    assert not calls.runs


@pytest.mark.parametrize(
    "axes", [["seed=range(10000000000)"], ["seed=range(101)", "lr=range(100)"]]
)
def test_too_many_jobs_are_refused_at_once(tmp_path, capsys, axes):
    assert main(["-m", *axes, f"out={tmp_path / 'sweep'}"]) == 1
    assert "more than 10,000 jobs" in capsys.readouterr().err
    assert not (tmp_path / "sweep").exists()
