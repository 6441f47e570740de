"""A run or a model keeps the decoding that it was made with."""

import json
import shutil

import numpy as np
import pytest

import fednas
from fednas.cli import main
from fednas.config import composed
from fednas.config.settings import Settings
from fednas.data.files import scale
from fednas.errors import FedNASError
from fednas.store.identity import folder_name
from fednas.store.stored import StoredRun
from tests import support
from tests.data.samples import save, write_dicom

QUICK = ("dataset.image_size=8", "baseline=fedavg", "model=cnn", "rounds=1", "partition.clients=2")


def levels(model, images):
    return np.rint((model.preprocess(images).numpy()[:, 0] + 1) * 127.5)


@pytest.mark.parametrize(
    "name",
    [
        "folder-global-fednas-37ac81d7-30+60",
        "table-global-fednas-62934369-30+60",
        "cifar10-global-fednas-01c9e09b-50+500",
        "gld23k-global-fednas-a3249712-50+500",
    ],
)
def test_later_keys_leave_a_run_the_folder_that_the_release_gave_it(name):
    config = composed([f"dataset={name.partition('-')[0]}"])
    assert folder_name(Settings.checked(config).as_config()) == name


def test_a_run_from_before_the_versions_keeps_its_pixels_and_is_not_refused(tmp_path, monkeypatch):
    for number in range(12):
        path = tmp_path / "scans" / f"site{number % 2}" / f"class{number % 3}" / f"{number}.png"
        save(path, np.full((8, 8), 32896 + 300 * number if number else 1028, np.uint16))
        save(path.with_stem(f"{number}_mask"), np.eye(8, dtype=np.uint8) + number)
    dark, out = tmp_path / "scans/site0/class0/0.png", tmp_path / "run"
    given = (*QUICK, "dataset=folder", f"dataset.root={tmp_path / 'scans'}", "mode=personalized")
    with monkeypatch.context() as patch:
        patch.setattr("fednas.data.reader.NEWEST", 1)
        support.run(out, *given)
    record, results = (
        json.loads((out / name).read_bytes()) for name in ("run.json", "results.json")
    )
    del record["environment"]["decoding"], record["environment"]["numerics"]
    record["format"] = 1
    shutil.rmtree(out / "sites")
    for key in ("decoding", "window", "scale"):
        del results["global_model"]["card"]["preprocessing"][key]
    (out / "run.json").write_text(json.dumps(record))
    (out / "results.json").write_text(json.dumps(results))

    for model in (fednas.load_model(out), fednas.load_model(out, "site0")):
        assert (levels(model, dark) == 64).all()
    scan = write_dicom(tmp_path / "scan.dcm", np.full((8, 8), 77, np.uint8))
    assert (levels(model, scan) == 77).all()
    with pytest.raises(FedNASError, match="fednas resume"):
        support.run(out, *given, "rounds=2")
    assert main(["resume", str(out), "rounds=2"]) == 0
    longer = StoredRun(out).results
    assert (longer["rounds"], longer["data_sha256"]) == (2, results["data_sha256"])
    assert "seem to be masks" in longer["warnings"][0]
    with pytest.raises(FedNASError, match="seem to be masks"):
        support.run(out, *given, "overwrite=true")
    record["environment"]["decoding"] = str(scale.NEWEST + 1)
    (out / "run.json").write_text(json.dumps(record))
    shutil.rmtree(out / "sites")
    with pytest.raises(FedNASError, match="a newer FedNAS"):
        fednas.load_model(out, "site0")


def test_a_model_predicts_on_its_datasets_scale(tmp_path, capsys, warnings):
    values = np.random.default_rng(0).integers(-1000, 1551, size=(30, 8, 8)).astype(np.int16)
    values[0, 0, :2] = -1000, 1550
    np.savez(tmp_path / "ct.npz", images=values, labels=np.resize(["a", "b"], 30))
    given = ("dataset=npz", f"dataset.root={tmp_path / 'ct.npz'}", "partition=iid")
    run = support.run(tmp_path / "run", *QUICK, *given)
    assert json.loads((run.folder / "run.json").read_bytes())["environment"]["decoding"] == "4"

    model, dark = fednas.load_model(run), np.full((8, 8), 30, np.int16)
    scan = write_dicom(tmp_path / "new/IM1", dark, RescaleSlope=1, RescaleIntercept=-30)
    assert (levels(model, scan) == 100).all()
    assert "is blank on the model's scale, from -1000 to 1550" in warnings[-1]
    assert (levels(model, dark[None]) == 103).all()
    assert (levels(model, np.full((1, 8, 8), 0.2)) == 51).all()
    capsys.readouterr()
    assert main(["predict", str(run.folder), str(scan.parent)]) == 0
    assert capsys.readouterr().out.split("\t")[:2] == [str(scan), *model.predict(scan)]
