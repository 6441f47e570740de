import json
import shutil
import sys

import numpy as np
import pytest
import torch
import yaml

import fednas
from fednas.data.digits import Digits
from fednas.data.reader import Forecast
from fednas.errors import FedNASError
from fednas.spaces.genotype import PUBLISHED
from tests.methods import METHODS
from tests.runs import FEDAVG, SMALL_SEARCH

IMAGES = np.random.default_rng(0).integers(256, size=(5, 1, 8, 8), dtype=np.uint8)
OWN_CODE = """
from torch import nn

def network(spec):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, spec.classes))
"""


@pytest.fixture
def personalized(finished):
    return finished(*METHODS["adapted fedavg"]).folder


@pytest.fixture
def folder(personalized, tmp_path):
    """A copy without the sites' own models, which must then be made again."""
    without = shutil.ignore_patterns("sites")
    return shutil.copytree(personalized, tmp_path / "moved run", ignore=without)


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    """A module that can be imported, and has not been."""
    (tmp_path / "somebodys_code.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    yield "somebodys_code"
    sys.modules.pop("somebodys_code", None)


def edit_config(folder, group, **values):
    config = yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8"))
    config[group] |= values
    (folder / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")


def test_a_global_model_needs_neither_the_data_nor_the_settings(personalized, folder, monkeypatch):
    expected = fednas.load_model(personalized).probabilities(IMAGES)
    (folder / "config.yaml").unlink()
    monkeypatch.setattr(Digits, "read", None)
    assert np.array_equal(fednas.load_model(folder).probabilities(IMAGES), expected)


def test_loading_writes_nothing_and_draws_no_random_number(folder):
    def files():
        return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}

    before, generator = files(), torch.get_rng_state()
    with torch.inference_mode():
        first = fednas.load_model(folder, 2)
    again = fednas.load_model(folder, "2")
    assert np.array_equal(first.probabilities(IMAGES), again.probabilities(IMAGES))
    assert files() == before
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_client_needs_the_very_same_data(folder):
    edit_config(folder, "dataset", limit=121)
    with pytest.raises(FedNASError, match=r"(?s)are not those of the run.*--data"):
        fednas.load_model(folder, 0)


def test_a_client_starts_no_download(folder, monkeypatch):
    monkeypatch.setattr(Digits, "forecast", lambda self: Forecast(1, 1, 1, 1, 1))
    monkeypatch.setattr(Digits, "read", None)
    with pytest.raises(FedNASError, match="fednas prepare"):
        fednas.load_model(folder, 0)


def test_a_score_that_does_not_come_out_again_is_said_so(folder, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "fednas.inference.replay.log.warning", lambda *parts: warnings.append(parts)
    )
    accuracy = fednas.load_model(folder, 0).card.test_accuracy
    assert not warnings
    results = json.loads((folder / "results.json").read_bytes())
    results["clients"][0]["test_accuracy"] = 0.987
    (folder / "results.json").write_text(json.dumps(results))
    assert fednas.load_model(folder, 0).card.test_accuracy == accuracy
    assert "98.70%" in warnings[0]


def test_models_come_from_the_selected_round(finished):
    # Steps too small to change a prediction, so validation keeps the first round.
    settings = (*FEDAVG, "mode=personalized", "baseline=ditto", "lr=1e-6")
    first, longer = finished(*settings, "rounds=1"), finished(*settings, "rounds=3")
    assert longer.results["selected_round"] == 1
    assert longer.results["state_sha256"] != first.results["state_sha256"]
    for client in (None, 0):
        weights = (fednas.load_model(each, client).network.state_dict() for each in (first, longer))
        torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_run_that_gave_the_clients_genotypes_may_be_gone(run, copied):
    search = copied(*METHODS["personalized fednas"]).folder
    stored = run("mode=transfer", *SMALL_SEARCH, f"genotype={search}", out="transfer")
    shutil.rmtree(search)
    shutil.rmtree(stored.folder / "sites")
    assert stored.results["genotype"] is None
    own = stored.results["clients"][2]
    model = fednas.load_model(stored, own["id"])
    assert model.card.network.genotype == own["genotype"]
    assert sum(each.numel() for each in model.network.parameters()) == own["parameters"]


def test_the_genotype_file_may_be_gone(run, tmp_path):
    (genotype := tmp_path / "cells.txt").write_text(str(PUBLISHED["DARTS_V2"]))
    stored = run("mode=personalized", "baseline=fedavg", "model=derived", f"genotype={genotype}")
    genotype.unlink()
    shutil.rmtree(stored.folder / "sites")
    assert fednas.load_model(stored, 0).card.network.genotype == stored.results["genotype"]


@pytest.mark.parametrize("group", ["dataset", "partition", "baseline", "model", "search"])
def test_a_folder_cannot_have_code_imported(folder, own_code, group):
    edit_config(folder, group, _target_=f"{own_code}.network")
    with pytest.raises(FedNASError, match=r"somebodys_code\.network.*--trust"):
        fednas.load_model(folder, 0)
    assert own_code not in sys.modules


def test_a_folders_executor_and_logger_are_never_used(folder, own_code):
    for group in ("executor", "logger"):
        edit_config(folder, group, _target_=f"{own_code}.network")
    assert fednas.load_model(folder, 0, trust=True).card.client == "0"
    assert own_code not in sys.modules


def test_a_network_of_ones_own_loads_with_trust(run, own_code):
    stored = run("mode=personalized", "baseline=fedavg", f"model._target_={own_code}.network")
    exported = fednas.load_model(stored, 1, trust=True).export(stored.folder / "export")
    del sys.modules[own_code]
    for source, client in [(stored, None), (stored, 1), (exported, None)]:
        with pytest.raises(FedNASError, match="--trust"):
            fednas.load_model(source, client)
    assert own_code not in sys.modules
    assert len(fednas.load_model(exported, trust=True).predict(IMAGES)) == len(IMAGES)


def test_a_folder_without_that_model_says_why(folder, run, finished, tmp_path):
    def refusal(*arguments):
        with pytest.raises(FedNASError) as caught:
            fednas.load_model(*arguments)
        return str(caught.value)

    assert "no client '7'. Choose from '0', '1', '2'" in refusal(folder, 7)
    assert "There is no folder" in refusal(tmp_path / "absent")
    assert f"such as {folder}" in refusal(tmp_path)
    assert "export of the global model" in refusal(fednas.load_model(folder).export(tmp_path), 0)
    assert "one model for all clients" in refusal(finished(*FEDAVG), 0)
    assert "diverged" in refusal(run("baseline=fedavg", "lr=1e30", "clip=null", out="diverged"))
    for path in folder.rglob("*.safetensors"):
        path.write_bytes(b"")
    assert "missing or damaged" in refusal(folder)
    (folder / "results.json").unlink()
    assert "has not finished" in refusal(folder)


def test_a_folder_of_clients_exports_names_them_and_takes_a_client(personalized, tmp_path):
    for client in "01":  # a site's own folder has the files of an export, but for the ONNX one
        shutil.copytree(personalized / "sites" / client, tmp_path / f"export/client-{client}")
    assert fednas.load_model(tmp_path / "export", "1").card.client == "1"
    for client in (None, "2"):
        with pytest.raises(FedNASError, match=r"single clients.*export.client-0, .*client-1"):
            fednas.load_model(tmp_path / "export", client)
