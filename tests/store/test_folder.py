import shutil

import pytest
import yaml

from fednas.errors import FedNASError
from fednas.store import report_files
from fednas.store.files import write_json
from fednas.store.folder import RunFolder
from fednas.store.identity import Identity, folder_name
from fednas.store.stored import StoredRun
from tests.runs import Crash, contents

CONFIG = {
    "dataset": {"name": "folder", "root": "here"},
    "mode": {"name": "global"},
    "baseline": {"name": "fednas"},
    "executor": {"name": "inline"},
    "rounds": 5,
    "retrain": {"rounds": 20},
    "lr": 0.1,
}


def identity(data="d", torch="2.0", totals=None, **changes):
    totals = totals or {"rounds": [], "retrain.rounds": []}
    config = CONFIG | changes
    return Identity(config, {"data": data}, {"torch": torch}, totals)


@pytest.fixture
def folder(tmp_path):
    """A finished run."""
    folder = RunFolder(tmp_path / "run")
    folder.claim(identity(), overwrite=False)
    for name in ("checkpoint/search/file", "figures/cells.svg", "metrics.csv", "results.json"):
        (folder.path / name).parent.mkdir(parents=True, exist_ok=True)
        (folder.path / name).write_text(name)
    return folder


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"executor": {"name": "processes", "workers": 2}},
        {"logger": {"name": "wandb"}, "out": "elsewhere", "report": False},
        {"dataset": {"name": "folder", "root": "moved", "images_url": "mirror"}},
        {"keep_local": [], "proximal": 0},
    ],
)
def test_what_does_not_bear_on_the_result_may_change(folder, warnings, changes):
    before = contents(folder.path)
    folder.claim(identity(**changes), overwrite=False)
    assert contents(folder.path) == before
    assert not warnings


@pytest.mark.parametrize(
    ("changes", "lines"),
    [
        ({"lr": 0.2, "new_key": "α"}, ["lr was 0.1, and is now 0.2", 'is now "α"']),
        ({"rounds": 4}, ["rounds was 5, and is now 4; it can only be raised"]),
        ({"rounds": 6, "lr": 0.2}, ["lr was 0.1"]),
        ({"data": "other"}, ["the data changed"]),
    ],
)
def test_another_run_is_refused_with_the_differences(folder, changes, lines):
    before = contents(folder.path)
    with pytest.raises(FedNASError, match="overwrite=true") as refusal:
        folder.claim(identity(**changes), overwrite=False)
    assert all(line in str(refusal.value) for line in lines)
    assert contents(folder.path) == before


def test_other_software_gives_a_warning_even_for_a_finished_run(folder, warnings):
    folder.claim(identity(torch="2.1"), overwrite=False)
    assert folder.finished
    assert "torch 2.0 and now has 2.1" in warnings[0]


def test_an_extension_keeps_each_earlier_result(folder):
    folder.claim(identity(rounds=6), overwrite=False)
    assert not folder.finished
    assert not (folder.path / "figures").exists()
    (folder.path / "results.json").write_text("second")
    folder.claim(identity(rounds=7), overwrite=False)
    files = contents(folder.path)
    assert files["earlier/1/results.json"] == b"results.json"
    assert files["earlier/1/figures/cells.svg"] == b"figures/cells.svg"
    assert files["earlier/2/results.json"] == b"second"
    assert yaml.safe_load(files["earlier/2/config.yaml"])["rounds"] == 6
    assert "checkpoint/search/file" in files


def test_raising_a_total_that_the_run_does_not_use_only_warns(folder, warnings):
    before = contents(folder.path)
    folder.claim(identity(retrain={"rounds": 30}, totals={"rounds": []}), overwrite=False)
    assert contents(folder.path) == before
    assert warnings == [
        "Raising retrain.rounds changes nothing: this run's length is set by rounds."
    ]


@pytest.mark.parametrize(("rounds", "warns"), [(5, True), (6, False)])
def test_retraining_that_starts_anew_bends_no_schedule(folder, warnings, rounds, warns):
    totals = {"rounds": [], "retrain.rounds": ["the ramp"]}
    folder.claim(identity(rounds=rounds, retrain={"rounds": 30}, totals=totals), overwrite=False)
    assert any("the ramp depends on the number of rounds" in line for line in warnings) == warns


def test_overwrite_removes_our_files_and_no_others(folder):
    written = sorted(report_files.checksums(folder.path).items())
    write_json(folder.path / report_files.RECORD, {"format": 1, "files": written})
    for name in ("notes.txt", "figures/mine.svg"):
        (folder.path / name).write_text("mine")
    folder.claim(identity(lr=0.2), overwrite=True)
    left = contents(folder.path).keys() - {report_files.RECORD}
    assert left == {"config.yaml", "figures/mine.svg", "notes.txt", "run.json"}
    assert StoredRun(folder.path).config["lr"] == 0.2


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["config.yaml", "results.json", "run.json", "figures"])
def test_a_folder_with_someone_elses_files_is_left_alone(tmp_path, name, overwrite):
    (tmp_path / name).write_text('{"theirs": 1}')
    with pytest.raises(FedNASError, match=f"not a FedNAS run, and its {name}"):
        RunFolder(tmp_path).claim(identity(), overwrite)
    assert list(contents(tmp_path)) == [name]


@pytest.mark.parametrize("name", ["run.json", "config.yaml"])
def test_a_damaged_record_is_refused_until_overwritten(folder, name):
    (folder.path / name).write_text("{[")
    with pytest.raises(FedNASError, match=f"{name} is .*damaged.*overwrite=true"):
        folder.claim(identity(), overwrite=False)
    folder.claim(identity(), overwrite=True)
    assert StoredRun(folder.path).config == CONFIG


def test_a_result_without_its_settings_is_not_passed_off_as_another_runs(folder):
    shutil.rmtree(folder.path / "checkpoint")
    (folder.path / "config.yaml").unlink()
    with pytest.raises(FedNASError, match=r"config\.yaml is missing"):
        folder.claim(identity(lr=0.2), overwrite=False)


def test_a_run_that_died_between_its_first_two_writes_starts_again(tmp_path, monkeypatch):
    def crash(*_):
        raise Crash

    with monkeypatch.context() as patch:
        patch.setattr("fednas.store.folder.write_text", crash)
        with pytest.raises(Crash):
            RunFolder(tmp_path).claim(identity(), overwrite=False)
    RunFolder(tmp_path).claim(identity(data="other"), overwrite=False)
    (tmp_path / "checkpoint").mkdir()
    assert RunFolder(tmp_path).identity().content == {"data": "other"}


def test_a_folder_in_use_is_refused_and_then_free_again(folder):
    second = RunFolder(folder.path)
    with folder.locked(), pytest.raises(FedNASError, match="Another run"), second.locked():
        pass
    with second.locked():
        pass


def test_the_default_name_tells_settings_and_lengths_apart():
    name = folder_name(CONFIG)
    assert name.startswith("folder-global-fednas-")
    assert folder_name(CONFIG | {"executor": {"name": "dask"}}) == name
    assert folder_name(CONFIG | {"rounds": 6}) == name.removesuffix("5+20") + "6+20"
    assert folder_name(CONFIG | {"lr": 0.2}) != name
    assert "/" not in folder_name(CONFIG | {"baseline": {"name": "../mine"}})
