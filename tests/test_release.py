"""The released commands find, reuse, resume and extend what the release stored.

If a test here fails, make the code read the old files. Never change a fixture or its command.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import fednas
from fednas.cli import main
from fednas.config import composed
from fednas.config.settings import Settings
from fednas.report.comparison import compare
from fednas.running import provenance
from fednas.store.identity import NEUTRAL, computed_settings, flattened, folder_name
from fednas.store.stored import StoredRun
from tests.runs import contents, rounds_trained, tasks_performed

FIXTURES = Path(__file__).parent / "fixtures" / "release-0.1.0"
COMMANDS = yaml.safe_load((FIXTURES / "commands.yaml").read_bytes())
FOLDERS = {
    "finished": "digits-global-fednas-dfce1ed8-2+2",
    "half-done": "digits-personalized-ditto-e851f0c6-4+20",
    "private": "digits-personalized-fednas-84e0f151-2+20",
    "transfer": "digits-transfer-fednas-8c52f014-1+2",
    "sweep": "sweep-afc6975b",
}


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """A copy, seen by the version of torch that stored it."""
    record = json.loads((FIXTURES / "runs" / FOLDERS["finished"] / "run.json").read_bytes())
    monkeypatch.setattr(
        torch, "__version__", type(torch.__version__)(record["environment"]["torch"])
    )
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(FIXTURES / "runs", tmp_path / "runs")


def again(name, *more):
    """The rounds that the released command trains."""
    given = [*COMMANDS["runs"][name].split(), *COMMANDS["common"].split(), *more]
    with tasks_performed() as tasks:
        assert main(list({each.partition("=")[0]: each for each in given}.values())) == 0
    return sorted(set(rounds_trained(tasks))), len(tasks)


@pytest.mark.parametrize("name", ["finished", "private", "transfer", "sweep"])
def test_it_is_found_and_reused_without_a_word(runs, name, capsys, monkeypatch):
    monkeypatch.setitem(provenance.NUMERICS, "cpu", 1)  # the one warning, which is tested below
    assert again(name) == ([], 0)
    assert capsys.readouterr().err == ""
    assert {path.name for path in runs.iterdir()} == set(FOLDERS.values())
    for stored in (FIXTURES / "runs" / FOLDERS[name]).rglob("run.json"):
        assert contents(runs / stored.parent.relative_to(FIXTURES / "runs")) == contents(
            stored.parent
        )


@pytest.mark.parametrize("name", ["finished", "sweep"])
def test_later_keys_at_their_defaults_change_nothing(runs, name):
    neutral = "server=fedavg", "proximal=0", "keep_local=[]", "patience=null", "optimizer=sgd"
    assert again(name, *neutral) == ([], 0)


def test_the_half_done_run_resumes(runs):
    assert again("half-done")[0] == [3, 4]
    resumed = StoredRun(runs / FOLDERS["half-done"])
    again("half-done", "out=unbroken")
    # Another CPU may round differently.
    losses = [
        [row["train_loss"] for row in run.metrics] for run in (resumed, StoredRun(Path("unbroken")))
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "more", "rounds"),
    [
        ("finished", ["retrain.rounds=3"], [3]),
        ("transfer", ["retrain.rounds=3"], [3]),
        ("sweep", ["rounds=3"], [3]),
        ("private", ["rounds=3", f"out=runs/{FOLDERS['private']}"], [3]),
    ],
)
def test_it_is_extended(runs, monkeypatch, name, more, rounds):
    monkeypatch.setitem(provenance.NUMERICS, "cpu", 1)  # or a new folder would get no head start
    assert again(name, *more)[0] == rounds


def test_other_numerics_warn_and_give_no_head_start(runs, capsys):
    assert again("finished") == ([], 0)
    assert (
        f"began with numerics 1 and now has {provenance.NUMERICS['cpu']}" in capsys.readouterr().err
    )
    assert again("finished", "retrain.rounds=3")[0] == [1, 2, 3]


def test_old_and_new_jobs_share_a_row_of_the_report(runs):
    again("sweep", "seed=1", "out=new")
    folders = [*(runs / FOLDERS["sweep"]).glob("lr=*"), *Path("new").glob("lr=*")]
    (comparison,) = compare([StoredRun(folder) for folder in folders])
    assert [len(method.trials) for method in comparison.methods] == [4]


@pytest.mark.parametrize("name", ["private", "transfer"])
def test_a_clients_model_is_rebuilt(runs, name):
    run = StoredRun(runs / FOLDERS[name])
    accuracy = fednas.load_model(run, "1").card.test_accuracy
    assert accuracy == pytest.approx(run.results["clients"][1]["test_accuracy"], abs=0.2)


def test_the_export_predicts_as_its_own_onnx_file_does():
    import onnxruntime

    model, images = (
        fednas.load_model(FIXTURES / "exported"),
        np.random.default_rng(0).random((5, 8, 8)),
    )
    session = onnxruntime.InferenceSession(FIXTURES / "exported" / "model.onnx")
    (logits,) = session.run(None, {"images": model.preprocess(images).numpy()})
    expected = torch.from_numpy(logits).softmax(1)
    np.testing.assert_allclose(model.probabilities(images), expected, atol=1e-5)


def test_every_later_key_is_listed_with_its_default():
    released = flattened(StoredRun(FIXTURES / "runs" / FOLDERS["finished"]).config)
    today = flattened(Settings.checked(composed(COMMANDS["common"].split())).as_config())
    # tests/data/test_stored.py has the keys that only other datasets have.
    expected = {k: v for k, v in NEUTRAL.items() if k in today or not k.startswith("dataset.")}
    assert {key: today[key] for key in today.keys() - released.keys()} == expected


def test_a_class_that_has_moved_leaves_a_run_the_same():
    new = Settings.checked(composed(["dataset=tensors"])).as_config()
    old = new | {"dataset": new["dataset"] | {"_target_": "fednas.data.tensors.OwnTensors"}}
    assert new != old
    assert folder_name(new) == folder_name(old)
    assert computed_settings(new)["dataset._target_"] == "fednas.data.tensors.OwnTensors"
