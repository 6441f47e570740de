"""What commit 931ba58 stored opens, keeps its models, and goes on under today's heads.

If a test here fails, make the code read the old files. Never change a fixture or its command.
Its real studies go on in tests/study/test_studies.py.
"""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from safetensors.torch import load_file

import fednas
from fednas.cli import main
from fednas.report.comparison import compare
from fednas.report.tables import tables_of
from fednas.store.folder import RunFolder
from fednas.store.stored import StoredRun
from tests.runs import contents, models_met, rounds_trained, stamps, tasks_performed

RELEASE = Path(__file__).parent / "fixtures" / "release-931ba58"
COMMANDS = yaml.safe_load((RELEASE / "commands.yaml").read_bytes())
FINISHED = "runs/tuned", "runs/frozen", "runs/fixed-network", "studies/backbones/coordinator"


def copy_release(folder):
    shutil.copytree(RELEASE, folder)
    (folder / "weights").mkdir()
    runpy.run_path(str(RELEASE / "weights.py"))["write"](folder / "weights")
    return folder


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_release(tmp_path / "release"))


def resumed(name, *more):
    with tasks_performed() as tasks:
        assert main(["resume", f"runs/{name}", *more]) == 0
    return StoredRun(Path("runs", name)), tasks


def tensors_of(model):
    return dict(model.network.state_dict())


def test_every_finished_run_has_its_tables():
    runs = [StoredRun(RELEASE / name) for name in FINISHED]
    comparisons = compare(runs)
    assert sum(len(method.trials) for x in comparisons for method in x.methods) == len(runs)
    assert all(tables_of(each)[0] for each in comparisons)
    site = runs[0].results["sites"][0]
    assert (site["test_images"], site["ece"]) == (11, pytest.approx(1 - site["calibration"][0][1]))


def test_finished_models_keep_their_bits_without_data_or_weights():
    before = stamps(RELEASE)
    for client, index in ("north", 0), ("south", 1):
        stored = load_file(RELEASE / f"runs/tuned/sites/{index}/model.safetensors")
        model = fednas.load_model(RELEASE / "runs/tuned", client)
        torch.testing.assert_close(tensors_of(model), stored, rtol=0, atol=0)
    images = sorted(RELEASE.glob("scans/north/*/*.png"))
    for folder in "runs/frozen", "studies/backbones/coordinator", "studies/backbones/north":
        predicted = fednas.load_model(RELEASE / folder).predict(images)
        assert np.mean(np.array(predicted) == [path.parent.name for path in images]) > 0.9
    assert stamps(RELEASE) == before


def test_its_export_predicts_as_its_own_onnx_file_does():
    model = fednas.load_model(RELEASE / "exported")
    images = sorted(RELEASE.glob("scans/south/*/1*.png"))
    session = onnxruntime.InferenceSession(RELEASE / "exported/model.onnx")
    (logits,) = session.run(None, {"images": model.preprocess(images).numpy()})
    np.testing.assert_allclose(
        model.probabilities(images), torch.tensor(logits).softmax(1), atol=1e-5
    )


def test_a_lost_model_is_put_together_again_with_the_head_that_it_had(here):
    shutil.rmtree("runs/tuned/sites")
    again, exported = fednas.load_model("runs/tuned", "south"), fednas.load_model("exported")
    torch.testing.assert_close(tensors_of(again), tensors_of(exported), rtol=1e-5, atol=1e-7)


def test_writing_its_results_again_leaves_its_models_as_they_are(here):
    Path("runs/tuned/results.json").unlink()
    run, tasks = resumed("tuned")
    assert not rounds_trained(tasks)
    assert run.results["state_sha256"] == StoredRun(RELEASE / "runs/tuned").results["state_sha256"]
    for site in "01":
        path = f"runs/tuned/sites/{site}/model.safetensors"
        assert Path(path).read_bytes() == (RELEASE / path).read_bytes()


def test_a_half_done_search_goes_on_from_its_first_round(here):
    run, tasks = resumed("half-searched")
    assert {task.round for task in tasks if task.stage == "halving"} == {2}
    first, whole = (
        [each for each in x.results["candidates"] if each["generation"] == 1]
        for x in (run, StoredRun(RELEASE / "runs/tuned"))
    )
    assert [each["error"] for each in first] == pytest.approx([each["error"] for each in whole])
    assert run.results["test_accuracy"] > 0.9


def test_half_done_tuning_goes_on_with_its_own_adapters(here):
    stored = RunFolder(RELEASE / "runs/half-tuned").checkpoints("train").load().latest.shared
    with models_met() as met:
        run, tasks = resumed("half-tuned")
    assert set(rounds_trained(tasks)) == {2}
    start = next(shared for task, shared in met if task.kind == "train_backbone")
    adapters = [name for name in start if "lora_" in name]
    for name in adapters:
        assert any(start[name].equal(stored[x]) for x in stored if x.split()[0] == name)
    assert adapters
    model = fednas.load_model(run, "north")
    assert model.card.test_accuracy == run.results["clients"][0]["test_accuracy"] > 0.9


@pytest.mark.parametrize(("name", "rounds"), [("frozen", 1), ("fixed-network", 2)])
def test_resume_extends_it(here, name, rounds):
    run, tasks = resumed(name, f"rounds={rounds}")
    assert set(rounds_trained(tasks)) == {rounds}
    assert run.results["model"] == StoredRun(RELEASE / "runs" / name).results["model"]
    assert fednas.load_model(run).card.round is not None
    assert StoredRun(run.folder / "earlier/1").results == StoredRun(RELEASE / "runs" / name).results


def test_its_command_finds_it_and_does_no_work(here):
    command = f"{COMMANDS['common']} {COMMANDS['runs']['tuned']} dataset.decoding=3 out=runs/tuned"
    with tasks_performed() as tasks:
        assert main(command.split()) == 0
    assert not tasks
    assert contents(Path("runs/tuned")) == contents(RELEASE / "runs/tuned")


def test_a_new_export_of_a_sites_old_model_names_no_site_and_confirms_no_pair(here):
    before = json.loads(Path("studies/backbones/north/model.json").read_bytes())["origin"]
    assert main(["export", "studies/backbones/north", "--out", "new"]) == 0
    everything = b"".join(path.read_bytes() for path in Path("new").iterdir())
    assert "south" in json.dumps(before)
    assert b"south" not in everything
    assert not any(pair.encode() in everything for each in before for pair in each["data"].split())
