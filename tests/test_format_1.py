"""Runs that the first release stored must always open. Never write these fixtures again.

If a test here fails, make the code read the old files. A new format gets fixtures of its own.
"""

import shutil
from pathlib import Path

import pytest
from fednas.store.results import state_sha256

from fednas.config import composed
from fednas.config.settings import Settings
from fednas.running.experiment import run_experiment
from fednas.spaces import genotype_text
from fednas.store.checkpoint import Checkpoints
from fednas.store.stored import StoredRun
from tests.runs import contents, rounds_trained, tasks_performed

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"
COMMON = (
    "dataset.limit=150 partition=iid partition.clients=2 model.channels=2 model.cells=1 "
    "batch_size=32 local_epochs=1 lr=0.05 alpha_lr=0.01 retrain.lr=0.05 retrain.rounds=3 "
    "refresh_norms=false eval_every=100 device=cpu executor=inline logger=none report=false"
)
COMMANDS = {
    "global": f"{COMMON} rounds=1",
    "ditto": f"{COMMON} rounds=51 mode=personalized baseline=ditto clients_per_round=1 "
    "model=derived genotype=DARTS_V2",
}
LAST_PHASE = {"global": "retrain-after-1", "ditto": "train"}


@pytest.fixture
def copy(tmp_path, name):
    return shutil.copytree(FIXTURES / name, tmp_path / name)


def again(folder, *overrides):
    arguments = [*COMMANDS[folder.name].split(), *overrides, f"out={folder}"]
    return run_experiment(Settings.checked(composed(arguments)))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_file_opens(copy, name):
    run = StoredRun(copy)
    checkpoints = Checkpoints(copy / "checkpoint" / LAST_PHASE[name])
    ended = checkpoints.load_final()
    assert state_sha256(ended.latest, checkpoints) == run.results["state_sha256"]
    losses = [row["train_loss"] for row in checkpoints.load().history]
    assert losses == [row["train_loss"] for row in run.metrics[-run.results["rounds"] :]]
    assert run.metrics[-1]["test_accuracy"] == run.results["test_accuracy"]
    assert run.partition[2].sum() == Settings.checked(run.config).dataset.limit == 150
    assert genotype_text.load(str(copy)) == genotype_text.from_json(run.results)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_same_command_reuses_it(copy, name):
    with tasks_performed() as tasks:
        again(copy)
    assert not tasks
    assert contents(copy) == contents(FIXTURES / name)


@pytest.mark.parametrize("name", COMMANDS)
def test_its_weights_still_mean_the_same(copy, name):
    """Another CPU may round differently, and so turn an image or two."""
    (copy / "results.json").unlink()
    (copy / "checkpoint" / LAST_PHASE[name] / "final.json").unlink()
    scored, stored = again(copy).results, StoredRun(FIXTURES / name).results
    assert scored["state_sha256"] == stored["state_sha256"]
    assert scored["auroc"] == pytest.approx(stored["auroc"], abs=0.005)
    assert scored["test_accuracy"] == pytest.approx(stored["test_accuracy"], abs=0.07)


@pytest.mark.parametrize(
    ("name", "more", "rounds"),
    [
        ("global", "retrain.rounds=4", [4, 4]),
        ("global", "rounds=2", [2, 2, 1, 1, 2, 2, 3, 3]),
        ("ditto", "rounds=52", [52]),
    ],
)
def test_it_can_be_extended(copy, name, more, rounds):
    with tasks_performed() as tasks:
        assert again(copy, more).results["status"] == "finished"
    assert rounds_trained(tasks) == rounds
    assert StoredRun(copy / "earlier" / "1").results == StoredRun(FIXTURES / name).results
