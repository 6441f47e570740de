"""From a run's end to a reviewer's questions: sites' files, `evaluate`, thresholds and refusals."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn import metrics

import fednas
from fednas.cli import main
from fednas.errors import FedNASError
from fednas.inference.evidence import map_evidence
from fednas.inference.scored_model import ScoredModel
from fednas.models.heads import last_linear
from fednas.site.storage import SiteFolder
from tests import support
from tests.backbones import ONE
from tests.inference.test_export import untrained
from tests.test_third_release import copy_release

BRIGHTNESS = {"benign": 0, "cyst": 30, "tumour": 60}
CLASSES = list(BRIGHTNESS)
NOISE = np.random.default_rng(0).integers(256, size=(20, 3, 32, 32), dtype=np.uint8)


def write_patients(folder, classes, numbers):
    """Write two similar scans of each patient. A class shows in the upper half's brightness."""
    for number in numbers:
        rng, name = np.random.default_rng(number), classes[number % len(classes)]
        anatomy = rng.integers(120, size=(4, 4))
        anatomy[:2] += BRIGHTNESS[name]
        (folder / name).mkdir(parents=True, exist_ok=True)
        for view in range(2):
            scan = Image.fromarray(np.uint8(anatomy + rng.integers(60, size=(4, 4))))
            scan.resize((32, 32), Image.BILINEAR).save(folder / name / f"P{number:04}_{view}.png")
    return folder


@pytest.fixture(scope="module")
def study(tmp_path_factory, backbones):
    """North has enough patients for a detector, and no cysts. South has too few."""
    root = tmp_path_factory.mktemp("evaluated")
    write_patients(root / "scans/north", ["benign", "tumour"], range(90))
    write_patients(root / "scans/south", CLASSES, range(100, 130))
    write_patients(root / "next", ["benign", "tumour"], range(200, 230))
    data = f"dataset.root={root / 'scans'}", "dataset=folder", "dataset.image_size=32"
    sizes = "dataset.limit=null", "partition.clients=2", "rounds=0"
    return support.run(root / "run", *backbones, *ONE, *data, *sizes)


@pytest.fixture(scope="module")
def north(study):
    return fednas.load_model(study, "north")


def read_predictions(folder):
    with (folder / "predictions.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def probabilities(rows, classes=CLASSES):
    return np.array([[float(row[f"p_{name}"]) for name in classes] for row in rows])


def assert_as_reported(folder, reported, classes):
    """A site's predictions, read with scikit-learn, give the coordinator's figures and its own."""
    rows, measures = read_predictions(folder), json.loads((folder / "evaluation.json").read_bytes())
    labels, predicted = (np.array([row[key] for row in rows]) for key in ("label", "predicted"))
    present = sorted(set(labels))
    accuracy = metrics.accuracy_score(labels, predicted)
    balanced = metrics.recall_score(labels, predicted, labels=present, average="macro")
    columns = dict(zip(classes, probabilities(rows, classes).T, strict=True))
    auroc = np.mean([metrics.roc_auc_score(labels == name, columns[name]) for name in present])
    keys = "test_images", "test_accuracy", "test_balanced_accuracy", "auroc"
    assert [reported[key] for key in keys] == pytest.approx([len(rows), accuracy, balanced, auroc])
    own = [measures[key][0] for key in ("accuracy", "balanced_accuracy", "ece")]
    assert own == pytest.approx([accuracy, balanced, reported["ece"]])


def evaluate(model, out, *arguments):
    assert main(["evaluate", str(model), *map(str, arguments), f"out={out}"]) == 0
    return json.loads((out / "evaluation.json").read_bytes())


def test_each_sites_predictions_give_its_reported_figures(study):
    for index, reported in enumerate(study.results["sites"]):
        assert_as_reported(study.folder / f"sites/{index}", reported, CLASSES)
    measures = json.loads((study.folder / "sites/0/evaluation.json").read_bytes())
    assert measures["images"] == 2 * measures["patients"]
    assert measures["classes"]["cyst"]["sensitivity"] is None
    card = json.loads((study.folder / "sites/0/model.json").read_bytes())
    assert (card["not_tested"], "not tested" in card["note"]) == (["cyst"], True)
    assert "P00" not in (study.folder / "results.json").read_text(encoding="utf-8")


def test_the_gains_interval_counts_patients_and_not_images(study):
    for client in study.results["clients"]:
        for measure in ("accuracy", "balanced_accuracy"):
            gain = client[f"test_{measure}"] - client[f"alone_test_{measure}"]
            low, high = client[f"gain_{measure}_low"], client[f"gain_{measure}_high"]
            assert low < gain < high
            # Bonett and Price's margin where no patient differs; any who does only widens it.
            assert (high - low) / 2 > 0.999 * 1.96 * np.sqrt(2) / (client["test"] / 2 + 2)


def test_without_a_dataset_the_sites_own_test_is_repeated_on_a_page(study, tmp_path):
    evaluate(study.folder, tmp_path, "--client", "north")
    again, kept = read_predictions(tmp_path), read_predictions(study.folder / "sites/0")
    for key in ("path", "group", "label", "predicted", "unfamiliar"):
        assert [row[key] for row in again] == [row[key] for row in kept]
    np.testing.assert_allclose(probabilities(again), probabilities(kept), atol=1e-3)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    errors = sum(row["label"] != row["predicted"] for row in again)
    assert page.count("<img") == 2 * min(errors, 8) > 0
    assert page.index("Training") < page.index("not tested") < page.index("ROC curves")


def test_images_that_the_model_has_seen_are_left_out_and_counted(study, tmp_path):
    scans = shutil.copytree(study.folder.parent / "scans/north", tmp_path / "scans")
    tested = {row["path"].rpartition("/")[2] for row in read_predictions(study.folder / "sites/0")}
    first, *_, last = (path for path in sorted(scans.glob("*/*_0.png")) if path.name not in tested)
    Image.open(first).resize((48, 48)).save(first.with_name("Q1_0.jpg"), quality=95)
    Image.fromarray(NOISE[0, 0]).save(last.with_stem(last.stem.replace("_0", "_2")))
    write_patients(scans, ["benign"], [300])
    measures = evaluate(study.folder, tmp_path / "out", "--client=north", f"dataset.root={scans}")
    client = study.results["clients"][0]
    expected = {"training": client["train"], "validation": client["val"], "related": 2}
    assert measures["left_out"] == expected
    scored = {row["path"].rpartition("/")[2] for row in read_predictions(tmp_path / "out")}
    assert scored == tested | {"P0300_0.png", "P0300_1.png"}


def test_unfamiliar_images_get_no_class_unless_asked(study, north, tmp_path, capsys):
    blanks = np.ones_like(NOISE) * np.arange(0, 260, 13, dtype=np.uint8)[:, None, None, None]
    assert set(north.predict(np.r_[NOISE, blanks])) == {"unfamiliar"}
    assert north.predict(sorted(study.folder.parent.glob("next/*/*"))).count("unfamiliar") <= 3
    Image.fromarray(NOISE[0, 0]).save(path := tmp_path / "noise.png")

    def predict(*arguments):
        assert main(["predict", str(study.folder), str(path), *arguments]) == 0
        printed = capsys.readouterr()
        return printed.out.split("\t")[1], printed.err

    assert predict("--client=north")[0] == predict()[0] == "unfamiliar"
    assert predict("--client=north", "--always")[0] in CLASSES
    predicted, warning = predict("--client=south")
    assert predicted in CLASSES
    assert "100 training images of 50 patients" in " ".join(warning.split())


def test_a_private_model_gets_no_detector(north):
    card = north.card.model_copy(update={"private": True})
    scored = ScoredModel(card, load_model=None, site_images=None, kept_outputs=[])
    assert scored.fit_detector() is None


@pytest.mark.parametrize("flags", [[], ["--int8"]], ids=["float", "int8"])
def test_an_export_keeps_its_threshold_and_its_detector(study, north, tmp_path, capsys, flags):
    command = ["export", str(study.folder), "--client=north", f"--out={tmp_path / 'model'}", *flags]
    assert main([*command, "--positive=tumour", "--sensitivity=0.5"]) == 0
    model, new = fednas.load_model(tmp_path / "model"), study.folder.parent / "next"
    evaluate(tmp_path / "model", tmp_path / "out", f"dataset.root={new}")
    assert "cannot tell which images it was trained on" in " ".join(capsys.readouterr().out.split())

    rows = read_predictions(tmp_path / "out")
    files, predicted = [new / row["path"] for row in rows], [row["predicted"] for row in rows]
    is_positive = probabilities(rows)[:, 2] >= model.card.operating_point.threshold
    assert [name == "tumour" for name in predicted] == is_positive.tolist()
    assert predicted == model.predict(files, always=True) != north.predict(files, always=True)

    content = (tmp_path / "model/model.onnx").read_bytes()
    assert len(content) <= 1e6 * study.results["clients"][0]["megabytes"]
    images = torch.cat([model.preprocess(files), model.preprocess(NOISE)]).numpy()
    (scores,) = onnxruntime.InferenceSession(content).run(["unfamiliarity"], {"images": images})
    expected = np.r_[north.unfamiliarity(files), north.unfamiliarity(NOISE)]
    np.testing.assert_allclose(scores, expected, rtol=0.5 if flags else 1e-2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export --positive=tumour --sensitivity=0.95", "needs 19 validation patients with"),
        ("export --positive=cancer --specificity=0.5", "no class 'cancer'"),
        ("export --positive=tumour", "with --sensitivity or --specificity"),
        ("export --positive=tumour --sensitivity=95", "such as 0.95"),
        ("evaluate dataset.root=new", "Name a folder"),
        ("evaluate lr=1 out=check", "no use for 'lr=1'"),
        ("evaluate dataset.root=new dataset.image_size=8 out=check", "The model decides"),
        ("evaluate dataset.root=new out=check", "no class 'polyp'"),
        ("evaluate out=new", "would be replaced"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(
    study, tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    write_patients(tmp_path / "new", ["cyst"], [1, 2])
    (tmp_path / "new/cyst").rename("new/polyp")
    (tmp_path / "new/predictions.csv").write_text("mine")
    command, *options = arguments.split()
    assert main([command, str(study.folder), "--client=north", *options]) == 1
    assert message in " ".join(capsys.readouterr().err.split())
    assert (tmp_path / "new/predictions.csv").read_text() == "mine"
    assert not (study.folder / "export").exists()


def test_a_site_removes_only_an_evaluation_of_its_own_and_refuses_a_foreign_detector(
    study, tmp_path
):
    site = shutil.copytree(study.folder / "sites/0", tmp_path / "site")
    SiteFolder(site).remove_evaluation()
    assert not (site / "predictions.csv").exists()
    (site / "predictions.csv").write_text("mine")
    SiteFolder(site).remove_evaluation()
    assert (site / "predictions.csv").read_text() == "mine"
    other = untrained("cnn").export(tmp_path / "other")
    shutil.copy(site / "familiar.safetensors", other)
    with pytest.raises(FedNASError, match=r"familiar\.safetensors is missing or damaged"):
        fednas.load_model(other)


@pytest.mark.parametrize("name", ["backbone", "resnet8"])
def test_the_map_of_evidence_adds_up_to_the_logits(north, name):
    model = north if name == "backbone" else untrained(name, size=(32, 32))
    images, (_, head) = model.preprocess(NOISE[:2]), last_linear(model.network)
    maps, is_whole = map_evidence(model.network, images, torch.tensor([0, 2]), torch.tensor([1, 0]))
    with torch.no_grad():
        logits = model.network(images) - head.bias
    assert is_whole
    assert maps.std((1, 2)).min() > 0
    expected = logits[[0, 1], [0, 2]] - logits[[0, 1], [1, 0]]
    torch.testing.assert_close(maps.mean((1, 2)), expected, rtol=1e-3, atol=1e-4)


def test_deep_images_are_evaluated_on_the_models_own_scale(run, tmp_path):
    rng = np.random.default_rng(0)
    for folder, brightest in ("scans", 3000), ("dim", 900):
        for number in range(16):
            path = tmp_path / folder / f"class{number % 2}" / f"{number:02}.tif"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.float32(brightest * rng.random((8, 12)))).save(path)
    data = "dataset=folder", f"dataset.root={tmp_path / 'scans'}", "dataset.image_size=8"
    stored = run(*data, "baseline=fedavg", "model=cnn", "partition=iid", "partition.clients=1")
    evaluate(stored.folder, tmp_path / "out", f"dataset.root={tmp_path / 'dim'}")
    rows, model = read_predictions(tmp_path / "out"), fednas.load_model(stored)
    expected = model.probabilities([tmp_path / "dim" / row["path"] for row in rows])
    np.testing.assert_allclose(probabilities(rows, model.classes), expected, atol=1e-6)


def test_what_the_third_release_stored_can_be_evaluated(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_release(tmp_path / "release"))
    north, images = "dataset.root=scans/north", len(list(tmp_path.glob("release/scans/north/*/*")))
    assert evaluate("exported", tmp_path / "export", north)["images"] == images
    for model, results, arguments in (
        ("runs/tuned", "runs/tuned", ["--client=north"]),
        ("studies/backbones/north", "studies/backbones/coordinator", []),
    ):
        client = json.loads((tmp_path / "release" / results / "results.json").read_bytes())
        client = client["clients"][0]
        measures = evaluate(model, tmp_path / "out", *arguments, north)
        assert measures["left_out"]["training"] == client["train"]
        assert measures["accuracy"][0] == pytest.approx(client["test_accuracy"])
