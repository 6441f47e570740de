import csv
import hashlib
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from fednas.cli import main
from fednas.config import composed
from fednas.config.settings import Settings
from fednas.data.files import download
from fednas.data.files.decode import read_image
from fednas.data.gld23k import Gld23k
from fednas.errors import FedNASError
from fednas.store.identity import Identity
from fednas.store.stored import StoredRun
from tests.data.samples import SmallGld23k, write

SMALL = SmallGld23k()
TFF = {"train": "datasets/mini_gld_train_split.csv", "test": "datasets/mini_gld_test.csv"}
FEDML = {split: f"data_user_dict/gld23k_user_dict_{split}.csv" for split in TFF}
FLAT, NESTED = "images/{0}.jpg", "train/{0[0]}/{0[1]}/{0[2]}/{0}.jpg"


@pytest.fixture
def host(monkeypatch):
    with SMALL.hosted(monkeypatch) as server:
        yield server


@pytest.fixture
def reader(host):
    def reader(**options):
        usual = {"name": "gld23k", "image_size": 8, "min_user_images": 6, "official_test": False}
        return Gld23k(**usual | host.addresses | options)

    return reader


def local_copy(root, tables=TFF, photos=FLAT):
    for split, name in tables.items():
        write(root / name, SMALL.tables[split])
    for each, photo in SMALL.photos.items():
        write(root / photos.format(each), photo)
    return str(root)


def downloaded(cache):
    return {path.stem: path.read_bytes() for path in (cache / "gld23k/images").glob("*")}


def chosen_photos():
    return {each: SMALL.photos[each] for each in SMALL.chosen}


@pytest.mark.parametrize(
    ("tables", "photos"),
    [(TFF, FLAT), (FEDML, FLAT), (TFF, NESTED), ({}, NESTED), ({}, NESTED.removeprefix("train/"))],
)
def test_every_layout_gives_the_same_data(tmp_path, host, reader, tables, photos):
    root = tmp_path / "copy"
    images = reader(root=local_copy(root, tables, photos), official_test=True).read()
    assert images.owners.tolist() == ["7"] * 8 + ["12"] * 6 + [""] * 3
    assert images.train.labels.tolist() == [label for _, _, label in SMALL.train[:14]]
    assert (images.test.labels.tolist(), len(images.classes)) == ([101] * 3, 203)
    assert (
        images.pixels.open()[1] == read_image(root / photos.format(SMALL.chosen[1]), (8, 8))
    ).all()
    assert len(host.sent) == (0 if tables else 2)  # Landmarks v2 lacks only the split files


def test_a_faulty_copy_is_explained(tmp_path, host, reader):
    root = tmp_path / "copy"
    local = reader(root=local_copy(root))
    with pytest.raises(FedNASError, match="Use 8 or fewer"):
        reader(root=str(root), min_user_images=9).read()
    (root / FLAT.format(SMALL.chosen[0])).unlink()
    with pytest.raises(FedNASError, match=r"(?s)1 of the 14.*0012345678901234\.jpg: it is missing"):
        local.read()
    assert len(reader(root=str(root), skip_bad=True).read().train) == 13
    shutil.rmtree(root / "images")
    with pytest.raises(FedNASError, match="holds none of the images"):
        local.read()
    write(root / TFF["train"], SMALL.tables["train"].replace(b"12345678901234e5", b"1.23E+18"))
    with pytest.raises(FedNASError, match="line 3: this is not gld23k's"):
        local.read()
    (root / TFF["train"]).unlink()
    with pytest.raises(FedNASError, match=r"has no mini_gld_train_split\.csv"):
        local.read()
    assert not host.sent


def test_only_the_chosen_images_are_fetched_and_only_once(host, reader, empty_cache):
    images = reader().read()
    assert downloaded(empty_cache) == chosen_photos()
    archive = host.files["/images.zip"]
    index = 2**16  # what remotezip takes from the end, to find the list of members
    assert len(archive) > 3 * index
    moved = sum(size for path, size in host.sent if path == "/images.zip")
    assert moved <= 1.05 * sum(map(len, chosen_photos().values())) + index
    host.sent.clear()
    assert reader().read().fingerprint() == images.fingerprint()
    assert reader(root=str(empty_cache / "gld23k")).read().fingerprint() == images.fingerprint()
    assert not host.sent


@pytest.mark.parametrize("mishap", ["drop", 503, "garble"])
def test_each_request_may_fail_twice(host, reader, empty_cache, mishap):
    tries, index_start = Counter(), len(host.files["/images.zip"]) - 2**16

    def failing(path, start):
        tries[path, start] += 1
        has_checksum = (start or 0) < index_start
        return mishap if tries[path, start] <= 2 and (has_checksum or mishap != "garble") else None

    host.mishap = failing
    reader().read()
    assert downloaded(empty_cache) == chosen_photos()


def test_an_interrupted_download_continues(host, reader, empty_cache, monkeypatch):
    monkeypatch.setattr(download, "CONNECTIONS", 1)
    last = host.files["/images.zip"].index(f"images/{max(SMALL.chosen)}".encode()) - 30
    host.mishap = lambda path, start: "drop" if start == last else None
    with pytest.raises(FedNASError, match=r"Could not download .*the same command continues"):
        reader().read()
    assert set(downloaded(empty_cache)) == set(SMALL.chosen) - {max(SMALL.chosen)}
    assert reader().forecast().download_bytes == 140_000

    starts = []
    host.mishap = lambda path, start: starts.append(start)
    reader().read()
    assert downloaded(empty_cache) == chosen_photos()
    assert starts[1:] == [last]


def test_two_readers_share_one_download(host, reader):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda each: each.read().fingerprint(), [reader(), reader()])
    assert first == second
    assert (
        sum(size for _, size in host.sent) < 1.5 * sum(map(len, chosen_photos().values())) + 2**16
    )


@pytest.mark.parametrize(
    ("target", "mishap", "message"),
    [
        (".zip", "whole", "support range requests.*dataset.root=PATH"),
        (".zip", 403, "403 Client Error"),
        (".zip", "garble", "is not a zip file"),
        (".csv", 404, "404 Client Error"),
        (".csv", "garble", "checksum is not the published one"),
    ],
)
def test_a_useless_server_is_explained(host, reader, empty_cache, target, mishap, message):
    host.mishap = lambda path, start: mishap if path.endswith(target) else None
    with pytest.raises(FedNASError, match=message):
        reader().read()
    assert not list(empty_cache.rglob("*.jpg" if target == ".zip" else "*.csv"))


def test_an_archive_that_lacks_an_image(host, reader):
    archive = host.files["/images.zip"]
    host.files["/images.zip"] = archive.replace(b"/0012345678901234", b"/0012345678901235")
    with pytest.raises(FedNASError, match=r"lacks 1 of the images, such as 0012345678901234\.jpg"):
        reader().read()
    assert len(reader(skip_bad=True).read().train) == 13


def test_the_forecast_needs_no_download_and_ends_with_one(host, reader, tmp_path):
    paper = reader(min_user_images=201, image_size=224).forecast()
    assert (paper.images, paper.clients, paper.classes) == (8656, 27, 203)
    assert paper.disk_bytes - paper.download_bytes == 8656 * 3 * 224 * 224
    assert "fednas experiment=gld23k_quick" in paper.advice
    assert reader(min_user_images=1).forecast()[:2] == (23080, 233)
    assert reader(root=str(tmp_path)).forecast() is None
    assert not host.sent
    reader().read()
    assert reader().forecast() is None
    assert reader(min_user_images=1).forecast()[:4] == (19, 3, 203, 5 * 140_000)


def test_a_run_gives_its_estimates_before_its_first_request(host, tmp_path, capsys):
    said = []
    host.mishap = lambda path, start: said.append(capsys.readouterr().out) or 404
    overrides = "dataset=gld23k mode=personalized baseline=fedavg model=cnn dataset.image_size=8"
    overrides += " device=cpu executor=inline logger=none"
    addresses = (f"dataset.{key}={url}" for key, url in host.addresses.items())
    assert main([*overrides.split(), *addresses, f"out={tmp_path / 'run'}"]) == 1
    for part in ("1.21 GB to download", "of disk", "Time", "Memory", "experiment=gld23k_quick"):
        assert part in said[0]


def test_another_mirror_is_the_same_run():
    mirror = ["dataset.images_url=a", "dataset.splits_url=b", "dataset.min_user_images=1"]
    before, after = (Identity(composed(["dataset=gld23k", *more])) for more in ([], mirror))
    assert after.differences_from(before) == ["dataset.min_user_images was 201, and is now 1"]


@pytest.mark.parametrize(
    ("baseline", "lr", "rounds"),
    [
        ("fednas", 0.1, 500),
        ("fedavg", 0.1, 500),
        ("ditto", 0.001, 3000),
        ("perfedavg", 0.003, 3000),
        ("maml", 0.003, 500),
        ("local", 0.001, 3000),
        ("random", 0.1, 500),
    ],
)
def test_the_defaults_are_the_papers(baseline, lr, rounds):
    run = Settings.checked(
        composed(["dataset=gld23k", "mode=personalized", f"baseline={baseline}"])
    )
    assert (run.lr, run.rounds, run.clients_per_round) == (lr, rounds, 5)
    assert (run.partition.name, run.dataset.size) == ("natural", (224, 224))
    assert not run.dataset.official_test


def test_the_quick_preset_is_a_smaller_personalized_search():
    run = Settings.checked(composed(["experiment=gld23k_quick"]))
    assert (run.mode.name, run.model.name, run.lr) == ("personalized", "supernet", 0.1)
    forecast = run.dataset.forecast()
    assert (forecast.images, forecast.clients, forecast.advice) == (2700, 27, "")


@pytest.fixture(scope="module")
def stand_ins(real_data, tmp_path_factory):
    """The real split files, with noise in the place of every photograph."""
    root = tmp_path_factory.mktemp("gld23k")
    (root / "images").mkdir()
    for name in TFF.values():
        content = (real_data / "gld23k" / name.partition("/")[2]).read_bytes()
        write(root / name, content)
        for row in csv.DictReader(content.decode().splitlines()):
            pixels = hashlib.sha512(row["image_id"].encode()).digest()
            (root / FLAT.format(row["image_id"])).write_bytes(b"P5 8 8 255\n" + pixels)
    return root


def test_the_papers_filter_gives_the_published_counts(stand_ins, empty_cache):
    shutil.copytree(stand_ins / "datasets", empty_cache / "gld23k/datasets")
    forecast = Gld23k(image_size=8).forecast()
    assert (forecast.images, forecast.clients) == (8656, 27)
    assert forecast.download_bytes == (8656 + 1959) * 140_000


def shrunk_run(stand_ins, out, overrides):
    overrides += " dataset=gld23k dataset.image_size=8 rounds=1 model.channels=4 model.cells=1"
    overrides += " device=cpu executor=inline logger=none report=false"
    assert main([*overrides.split(), f"dataset.root={stand_ins}", f"out={out}"]) == 0
    return StoredRun(out).results


def test_personalized_fednas_runs_on_the_real_split_files(stand_ins, tmp_path):
    overrides = "mode=personalized dataset.limit=200 local_epochs=1"
    overrides += " search.candidates=[none,skip_connect,dil_conv_3x3]"
    results = shrunk_run(stand_ins, tmp_path / "run", overrides)
    clients = results["clients"]
    assert (results["status"], len(clients)) == ("finished", 27)
    assert sum(each["train"] + each["val"] + each["test"] for each in clients) == 200
    assert all(0 <= each["test_accuracy"] <= 1 and each["genotype"] for each in clients)


def test_a_global_run_takes_every_user_and_the_official_test_set(stand_ins, tmp_path):
    overrides = "dataset.min_user_images=1 dataset.limit=1600 clients_per_round=2 local_epochs=1"
    results = shrunk_run(stand_ins, tmp_path / "run", f"{overrides} baseline=fedavg model=cnn")
    assert (results["status"], len(results["clients"])) == ("finished", 233)
    assert not any(each["test"] for each in results["clients"])
    assert (results["test_accuracy"] * 1959) == pytest.approx(
        round(results["test_accuracy"] * 1959)
    )
