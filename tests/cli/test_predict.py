import shutil

import numpy as np
import pytest
from PIL import Image

import fednas
from fednas.cli import main
from fednas.config.settings import Settings
from fednas.data.digits import Digits
from fednas.errors import FedNASError
from tests import support


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    out = tmp_path_factory.mktemp("digits") / "run"
    settings = (
        "baseline=fedavg",
        "dataset.limit=400",
        "rounds=4",
        "partition=iid",
        "dataset.image_size=12",
    )
    return support.run(out, *settings).folder


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    """A colour run whose names would trip a file system or a terminal."""
    rng = np.random.default_rng(0)
    pair = rng.integers(256, size=(20, 3, 8, 10), dtype=np.uint8), np.arange(20) % 2
    return fednas.run(
        *("mode=personalized", "baseline=fedavg", "rounds=1", "report=false", "logger=none"),
        *("executor=inline", "device=cpu"),
        clients=dict.fromkeys(["../Süd", "a", "A"], pair),
        classes=["[red]Müller", "two\tcells\n\x1b[2J"],
        out=tmp_path_factory.mktemp("named") / "run",
    ).folder


@pytest.fixture
def predict(capsys):
    def predict(*arguments):
        capsys.readouterr()
        code = main(["predict", *map(str, arguments)])
        out, err = capsys.readouterr()
        return code, [line.split("\t") for line in out.splitlines()], err

    return predict


def save_digits(folder, count):
    images = Digits(image_size=8).read()
    paths = [folder / f"{row:02}.png" for row in range(count)]
    for path, pixels in zip(paths, images.pixels.open(), strict=False):
        Image.fromarray(pixels[0]).save(path)
    return paths, images.train.labels[:count]


def test_files_are_prepared_as_in_training(digits, tmp_path):
    paths, _ = save_digits(tmp_path, 5)
    trained_on = Digits(image_size=12).read().pixels.open()[:5]
    model = fednas.load_model(digits)
    np.testing.assert_allclose(model.preprocess(paths), trained_on / 127.5 - 1, atol=1e-6)
    small = Digits(image_size=8).read().pixels.open()[:5]
    for same in (small, small[:, 0], small / 255):
        assert model.preprocess(same).equal(model.preprocess(paths))
    assert model.predict(paths[3]) == model.predict(paths)[3:4]
    assert model.predict([]) == []
    with pytest.raises(FedNASError, match="takes images × 1 × height"):
        model.predict(small.repeat(3, axis=1))


def test_a_run_and_its_export_name_the_digits(digits, predict, tmp_path):
    paths, labels = save_digits(tmp_path, 70)
    code, lines, _ = predict(digits, *paths)
    assert code == 0
    assert [line[0] for line in lines] == list(map(str, paths))
    assert np.mean([int(line[1]) for line in lines] == labels) > 0.5
    assert main(["export", str(digits), "--out", str(tmp_path / "model")]) == 0
    (tmp_path / "._00.png").write_bytes(b"macOS leaves these")
    for images in (tmp_path, tmp_path / "*.png"):
        assert predict(tmp_path / "model", images) == (0, lines, "")


def test_top_lists_classes_from_the_likeliest(digits, predict, tmp_path):
    paths, _ = save_digits(tmp_path, 1)
    _, [line], _ = predict(digits, "--top", 99, *paths)
    chances = list(map(float, line[2::2]))
    assert sorted(line[1::2]) == list("0123456789")
    assert chances == sorted(chances, reverse=True)
    assert sum(chances) == pytest.approx(1, abs=1e-3)


def test_a_bad_image_costs_the_others_nothing(digits, predict, tmp_path):
    paths, _ = save_digits(tmp_path, 3)
    paths[1].write_text("not an image")
    code, lines, err = predict(digits, *paths)
    assert (code, [line[0] for line in lines]) == (1, [str(paths[0]), str(paths[2])])
    assert err.count("Error") == 1
    assert "01.png" in err
    code, lines, err = predict(digits, paths[0], tmp_path / "absent.png")
    assert (code, lines) == (1, [])
    assert "There is no image at" in err


def test_names_stay_text(named, predict, tmp_path):
    pixels = np.random.default_rng(1).integers(256, size=(8, 10, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "scan [1].png")
    code, [line], _ = predict(named, path, "--client", "../Süd", "--top", 2)
    assert code == 0
    expected = fednas.load_model(named, "../Süd").probabilities(pixels.transpose(2, 0, 1)[None])[0]
    names = ["[red]Müller", r"two\tcells\n\x1b[2J"]
    assert dict(zip(line[1::2], line[2::2], strict=True)) == {
        name: f"{chance:.4f}" for name, chance in zip(names, expected, strict=True)
    }
    assert "This is the global model" in predict(named, path)[2]


def test_deep_images_that_have_moved_are_read_as_in_training(run, predict, tmp_path):
    rng, scans = np.random.default_rng(0), tmp_path / "scans"
    for number in range(24):
        path = scans / f"site{number % 2}" / f"class{number % 3}" / f"{number:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(2**10, size=(20, 30), dtype=np.uint16)).save(path)
    dataset = ("dataset=folder", f"dataset.root={scans}", "dataset.image_size=8", "dataset.bits=10")
    stored = run(
        *dataset, "partition.clients=2", "mode=personalized", "baseline=fedavg", "model=cnn"
    )
    trained_on = Settings.checked(stored.config).dataset.read().pixels.open()
    moved = scans.rename(tmp_path / "moved")
    files = sorted(moved.rglob("*.png"))
    prepared = fednas.load_model(stored).preprocess(files)
    np.testing.assert_allclose(prepared, trained_on / 127.5 - 1, atol=1e-6)

    command = (stored.folder, files[0], "--client", "site1")
    scored = predict(*command)[:2]  # its data is not where it was, and is not needed
    shutil.rmtree(stored.folder / "sites")
    code, _, err = predict(*command)
    assert code == 1
    assert "--data PATH" in err
    assert predict(*command, "--data", moved)[:2] == scored
    files[-1].write_bytes(files[-2].read_bytes())
    assert "are not those of the run" in predict(*command, "--data", moved)[2]


def test_each_client_gets_a_folder_of_its_own(named):
    for client in ("../Süd", "a", "A"):
        assert main(["export", str(named), "--client", client]) == 0
    folders = list((named / "export").iterdir())
    assert len({folder.name.lower() for folder in folders}) == 3
    assert {fednas.load_model(folder).card.client for folder in folders} == {"../Süd", "a", "A"}
    assert fednas.load_model(named / "export" / "client-a").card.client == "a"
