import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from torch import nn

import fednas
from fednas.cli import main
from fednas.data.digits import Digits
from fednas.errors import FedNASError
from fednas.inference.card import Card
from fednas.inference.classifier import Classifier
from tests import support
from tests.methods import METHODS

WITHOUT_A_GLOBAL_MODEL = ("local", "local alpha", "transfer", "alone")

# One method for each kind of network and card. The others would only repeat their ONNX graphs.
EXPORTED = ("fednas", "retrain", "fedavg", "sampled search", "partial search", "ditto", "transfer")


def onnx_logits(folder, pixels):
    """What a user gets from model.json and model.onnx alone."""
    steps = json.loads((folder / "model.json").read_text(encoding="utf-8"))["preprocessing"]
    mean, std = (np.float32(steps[name])[:, None, None] for name in ("mean", "std"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession((folder / "model.onnx").read_bytes(), options)
    return session.run(["logits"], {"images": (np.float32(pixels) / 255 - mean) / std})[0]


def assert_all_forms_agree(model, folder, pixels):
    chances = model.probabilities(pixels)
    assert np.array_equal(fednas.load_model(folder).probabilities(pixels), chances)
    with torch.no_grad():
        logits = model.network(model.preprocess(pixels)).numpy()
    assert np.ptp(logits, axis=0).max() > 1e-4  # a constant would agree with anything
    tolerance = 1e-5 * max(1, np.abs(logits).max())
    np.testing.assert_allclose(onnx_logits(folder, pixels), logits, atol=tolerance)
    np.testing.assert_allclose(onnx_logits(folder, pixels[:1]), logits[:1], atol=tolerance)


@pytest.mark.parametrize("kind", METHODS)
def test_a_loaded_or_exported_model_has_the_reported_accuracy(copied, kind, monkeypatch):
    monkeypatch.delattr(
        "fednas.models.onnx_file._export_with_dynamo"
    )  # it takes minutes on a supernet
    stored, federation = copied(*METHODS[kind]), support.federation(*METHODS[kind])
    monkeypatch.setattr(Digits, "read", None)  # an export needs no data
    pixels, results = federation.images.pixels.open(), stored.results

    def hits(predict, client):
        return predict(pixels[client.test.rows]).argmax(1) == client.test.labels

    if stored.config["mode"]["name"] in ("global", "retrain"):
        model, choice = fednas.load_model(stored), []
        right = [hits(model.probabilities, each) for each in federation.clients]
        accuracy, reported = np.concatenate(right).mean(), results["test_accuracy"]
    else:
        client = federation.clients[1]
        model, choice = fednas.load_model(stored, client.id), ["--client", client.id]
        accuracy = hits(model.probabilities, client).mean()
        reported = results["clients"][1]["test_accuracy"]
        if kind not in WITHOUT_A_GLOBAL_MODEL:
            shared = fednas.load_model(stored)
            unadapted = np.mean([hits(shared.probabilities, c).mean() for c in federation.clients])
            assert unadapted == pytest.approx(results["unadapted_test_accuracy"])
            assert shared.card.test_accuracy == stated(results["unadapted_test_accuracy"], results)
            assert not np.allclose(*(each.probabilities(pixels[:9]) for each in (shared, model)))
        else:
            with pytest.raises(FedNASError, match="Choose with --client: '0', '1', '2'"):
                fednas.load_model(stored)
    assert accuracy == pytest.approx(reported)
    assert model.card.test_accuracy == stated(reported, results)
    assert model.card.round == results["selected_round"]
    if kind in EXPORTED:
        folder = stored.folder / "own"
        assert main(["export", str(stored.folder), *choice, "--out", str(folder)]) == 0
        assert_all_forms_agree(model, folder, pixels[:33])


def stated(accuracy, results):
    """A private run's models carry no score, since ε covers none."""
    return None if "epsilon" in results else accuracy


def untrained(name, channels=3, size=(9, 12), norm="batch", trust=False, **network):
    steps = {"mean": [0.4, 0.5, 0.6][:channels], "std": [0.2, 0.3, 0.1][:channels]}
    card = Card(
        classes=("Müller", "a\tb", "=c"),
        preprocessing={"channels": channels, "height": size[0], "width": size[1]} | steps,
        network={"name": name, "norm": norm} | network,
    )
    return Classifier(card, card.build(trust).state_dict(), trust)


def noise(model, count=3):
    steps = model.card.preprocessing
    return np.random.default_rng(0).integers(
        256, size=(count, steps.channels, *steps.size), dtype="u1"
    )


@pytest.mark.parametrize(
    ("name", "size", "norm"),
    [
        ("resnet18", (9, 12), "group"),
        ("densenet201", (9, 8), "batch"),
        ("cnn", (36, 70), "batch"),  # pools by a fraction, which only the newer exporter can do
    ],
)
def test_fixed_networks_export_at_awkward_sizes(tmp_path, capfd, name, size, norm):
    model = untrained(name, size=size, norm=norm)
    assert_all_forms_agree(model, model.export(tmp_path), noise(model))
    assert capfd.readouterr().out == ""
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


class BranchesOnItsInput(nn.Linear):
    def __init__(self, spec):
        super().__init__(3 * 9 * 12, spec.classes)

    def forward(self, images):
        return super().forward(images.reshape(images.shape[0], -1)) + int(images.sum() > 0)


def test_a_network_that_no_graph_can_follow_is_refused_and_not_frozen(tmp_path):
    model = untrained(f"{__name__}.BranchesOnItsInput", trust=True)
    with pytest.raises(FedNASError, match=r"cannot write this network as ONNX"):
        model.export(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return untrained("cnn").export(tmp_path_factory.mktemp("export"))


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "copy")


def test_the_files_are_standard_and_the_onnx_file_carries_the_card(folder):
    assert {path.name for path in folder.iterdir()} == {
        "model.json",
        "model.safetensors",
        "model.onnx",
    }
    model, graph = fednas.load_model(folder / "model.onnx"), onnx.load(folder / "model.onnx")
    onnx.checker.check_model(graph, full_check=True)
    card = json.loads({each.key: each.value for each in graph.metadata_props}["fednas"])
    assert card["format"] == 1
    assert card["classes"] == list(model.classes) == ["Müller", "a\tb", "=c"]
    assert card["preprocessing"]["std"] == [0.2, 0.3, 0.1]
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    torch.testing.assert_close(weights, dict(model.network.state_dict()), rtol=0, atol=0)


def edit_card(folder, change):
    card = json.loads((folder / "model.json").read_text(encoding="utf-8"))
    change(card)
    (folder / "model.json").write_text(json.dumps(card), encoding="utf-8-sig")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda card: card.update(format=2), "Upgrade FedNAS"),
        (lambda card: card.pop("classes"), r"damaged \(classes"),
        (lambda card: card.pop("sha256"), "model.safetensors is missing or damaged"),
        (lambda card: card["classes"].pop(), "weights do not fit"),
        (lambda card: card["preprocessing"].update(mean=[0, 0]), "one number for each channel"),
        (lambda card: card["network"].update(cells=3), "Cannot build the network 'cnn'"),
        (lambda card: card["network"].update(name="nowhere.network"), "--trust"),
    ],
)
def test_a_damaged_card_is_refused(folder, change, message):
    edit_card(folder, change)
    with pytest.raises(FedNASError, match=message):
        fednas.load_model(folder)


def test_one_changed_bit_of_the_weights_is_noticed(folder):
    content = bytearray((folder / "model.safetensors").read_bytes())
    content[-1] ^= 1
    (folder / "model.safetensors").write_bytes(content)
    with pytest.raises(FedNASError, match="missing or damaged"):
        fednas.load_model(folder)


def test_an_export_replaces_only_an_export(folder, tmp_path):
    model = untrained("cnn", channels=1)
    assert fednas.load_model(model.export(folder)).card.preprocessing.channels == 1
    for name in ("model.json", "model.onnx"):
        theirs = tmp_path / name.replace(".", "-")
        theirs.mkdir()
        (theirs / name).write_text("{}")
        with pytest.raises(FedNASError, match=f"its {name} would be replaced"):
            model.export(theirs)
        assert [path.read_text() for path in theirs.iterdir()] == ["{}"]
    with pytest.raises(FedNASError, match="is a file"):
        model.export(folder / "model.json")


@pytest.mark.parametrize("kind", [x for x in METHODS if "mode=personalized" in METHODS[x]])
def test_a_lost_or_damaged_model_is_made_again_bit_for_bit(copied, kind, warnings):
    stored = copied(*METHODS[kind])
    scored = [fednas.load_model(stored, each) for each in "01"]
    (stored.folder / "sites/0/model.json").unlink()
    (stored.folder / "sites/1/model.safetensors").write_bytes(b"damaged")
    warnings.clear()
    for model in scored:
        again = fednas.load_model(stored, model.card.client)
        weights = again.network.state_dict(), model.network.state_dict()
        torch.testing.assert_close(*weights, rtol=0, atol=0)
        assert again.card == model.card
    assert not warnings
