"""`fednas resume` goes by what a run stored."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from fednas.cli import main
from fednas.planning.stored import load_choice
from fednas.spaces.genotype import PUBLISHED
from fednas.store.stored import StoredRun
from tests import support
from tests.data.samples import write_images
from tests.methods import LINEAR, METHODS, RETRAIN
from tests.runs import FEDAVG, Crash, contents, outcome, rounds_trained, tasks_performed

SCANS = (*LINEAR, "dataset=folder", "dataset.root=scans", "dataset.image_size=8", "partition=iid")


@pytest.fixture
def resume(capsys):
    """Gives the exit code and standard error."""

    def resume(*arguments):
        capsys.readouterr()
        return main(["resume", *map(str, arguments)]), capsys.readouterr().err

    return resume


@pytest.fixture
def project(tmp_path, monkeypatch):
    write_images(tmp_path / "project/scans", *(f"{c}/{i}.png" for c in "ab" for i in range(16)))
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def test_a_broken_run_ends_as_an_unbroken_one_and_is_then_extended(run, finished, resume, tmp_path):
    with pytest.raises(Crash), tasks_performed(crash_at=3):
        run(*METHODS["ditto"])
    assert resume(tmp_path / "run")[0] == 0
    assert outcome(StoredRun(tmp_path / "run")) == outcome(finished(*METHODS["ditto"]))
    assert resume(tmp_path / "run", "rounds=5")[0] == 0
    longer = finished(*METHODS["ditto"], "rounds=5")
    assert outcome(StoredRun(tmp_path / "run")) == outcome(longer)
    with tasks_performed() as tasks:  # the command that would have made it
        run(*METHODS["ditto"], "rounds=5")
    assert not tasks


def test_a_run_and_its_data_may_move_together_or_apart(project, resume, tmp_path, monkeypatch):
    support.run("runs/a", *SCANS)
    monkeypatch.chdir(tmp_path)
    copy = shutil.copytree(project / "runs/a", tmp_path / "copy")
    assert resume(copy, "--trust", "rounds=3")[0] == 0  # by the folder that it began in

    run = project.rename(tmp_path / "moved") / "runs/a"
    assert resume(run, "--trust", "rounds=3")[0] == 0  # beside a folder above it
    assert outcome(StoredRun(run)) == outcome(StoredRun(copy))

    (tmp_path / "moved/scans").rename("X-rays (2024)")
    assert resume(run, "--trust") == (0, "")  # a finished run needs no data
    assert "does not exist" in resume(run, "--trust", "rounds=4")[1]
    assert resume(run, "--trust", "rounds=4", "dataset.root=X-rays (2024)")[0] == 0
    monkeypatch.chdir(run)
    assert resume(".", "--trust", "rounds=5")[0] == 0  # it remembers
    assert StoredRun(run).results["rounds"] == 5

    write_images(tmp_path / "X-rays (2024)", "a/new.png")
    assert "the data changed" in resume(run, "--trust", "rounds=6")[1]
    assert StoredRun(run).results["rounds"] == 5


def test_a_run_that_failed_before_its_first_checkpoint(project, resume, tmp_path, monkeypatch):
    with pytest.raises(Crash), tasks_performed(crash_at=0):
        support.run(tmp_path / "run", *SCANS)
    expected = outcome(support.run("unbroken", *SCANS))
    monkeypatch.chdir(tmp_path)
    assert resume("run", "--trust")[0] == 0
    assert outcome(StoredRun(Path("run"))) == expected


def test_the_genotypes_source_may_change_or_go_even_during_an_extension(run, resume, tmp_path):
    (source := tmp_path / "cells.txt").write_text(str(PUBLISHED["DARTS_V2"]))
    folder = run(*RETRAIN, f"genotype={source}", "retrain.rounds=1").folder
    assert resume(folder, "retrain.rounds=2")[0] == 0
    assert StoredRun(folder).config["genotype"] == str(source)
    source.write_text(str(PUBLISHED["FedNAS_V1"]))
    with pytest.raises(Crash), tasks_performed(crash_at=0):
        resume(folder, "retrain.rounds=3")
    source.unlink()
    assert resume(folder)[0] == 0
    expected = run(*RETRAIN, "retrain.rounds=3", out="whole").results["state_sha256"]
    assert StoredRun(folder).results["state_sha256"] == expected


def test_the_executor_and_the_logger_may_change(copied, resume):
    folder = copied(*FEDAVG).folder
    assert resume(folder, "executor.workers=1", "executor=auto", "rounds=3", "threads=1")[0] == 0
    assert resume(folder, "logger=none", "executor.workers=null", "rounds=4")[0] == 0
    executor = StoredRun(folder).config["executor"]
    assert (executor["name"], executor["workers"]) == ("auto", None)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ("lr=0.1", "lr would make this another run"),
        ("dataset=cifar10", "dataset would make this another run"),
        ("dataset.decoding=1", "would make this another run"),
        ("overwrite=true", "would make this another run"),
        ("rounds.x=1", "would make this another run"),
        ("rounds=1", "it can only be raised"),
        ("rounds=many", "rounds=many: should be a whole number"),
        ("rounds=3,4", "Ambiguous"),
        ("rounds", "Write settings as key=value"),
        ("executor=ray", "There is no executor=ray"),
        ("executor.typo=1", "executor.typo is not a setting"),
        ("genotype=DARTS_V2", "has no use with model=cnn"),
    ],
)
def test_a_change_that_it_cannot_take_is_refused(copied, resume, change, says):
    before = contents(folder := copied(*FEDAVG).folder)
    code, errors = resume(folder, change)
    assert (code, contents(folder)) == (1, before)
    assert says in errors
    assert "Cannot use" not in errors  # the stored settings are sound


def test_what_is_no_simulated_run_of_this_version_is_refused(copied, resume, tmp_path):
    folder = copied(*FEDAVG).folder
    assert "holds no run" in resume(tmp_path / "absent")[1]
    assert f"such as {folder}" in resume(tmp_path)[1]
    record = json.loads((folder / "run.json").read_bytes())
    record["environment"]["decoding"] = "99"
    for newer in (record, {"format": 99}):
        (folder / "run.json").write_text(json.dumps(newer))
        assert "Upgrade" in resume(folder, "rounds=3")[1]
    (folder / "profiles.json").touch()
    assert "`fednas serve`" in resume(folder, "rounds=3")[1]


@pytest.mark.parametrize(
    "naming",
    [
        {"executor": {"_target_": "strangers.Executor"}},
        {"callbacks": ["strangers.Callback"]},
        {"keep_local": ["strangers:tensors"], "mode": {"name": "personalized"}},
    ],
)
def test_a_folder_imports_nothing_without_trust(copied, resume, tmp_path, monkeypatch, naming):
    (tmp_path / "strangers.py").write_text("raise SystemExit('imported')")
    monkeypatch.chdir(tmp_path)
    run = copied(*FEDAVG)
    (run.folder / "config.yaml").write_text(yaml.safe_dump(run.config | naming))
    with tasks_performed() as tasks:
        assert "--trust" in resume(run.folder, "rounds=3")[1]
    assert not rounds_trained(tasks)
    with pytest.raises(SystemExit, match="imported"):
        resume(run.folder, "rounds=3", "--trust")


def test_a_folders_scheduler_needs_trust_too(copied, resume):
    run = copied(*FEDAVG)
    dask = load_choice("executor/dask") | {"address": "tcp://127.0.0.1:1"}
    (run.folder / "config.yaml").write_text(yaml.safe_dump(run.config | {"executor": dask}))
    assert "names a Dask scheduler" in resume(run.folder, "rounds=3")[1]
    assert resume(run.folder, "rounds=3", "executor=inline")[0] == 0
