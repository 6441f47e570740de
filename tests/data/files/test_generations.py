"""The cache keeps no copy of images that the user has changed or removed."""

import shutil

import pytest
from filelock import FileLock

from fednas.data.files import generations
from tests import support
from tests.data import cases
from tests.data.cases import X, Y
from tests.data.samples import noise, write_images
from tests.data.test_leaks import load


def holds(cache, content):
    return any(content in file.read_bytes() for file in cache.rglob("*") if file.is_file())


def pixels_of(image):
    return image.transpose(2, 0, 1).tobytes()


def in_folders(folder, numbers):
    shutil.rmtree(folder, ignore_errors=True)
    for n in numbers:
        cases.save(folder / f"{Y[n]}/{n}.png", X[n])
    return "folder", folder, {}


@pytest.mark.parametrize(
    "build", [in_folders, lambda folder, numbers: cases.npz(folder, x=X[numbers], y=Y[numbers])]
)
def test_a_change_removes_the_old_copies_at_every_size(build, tmp_path, empty_cache):
    data = build(tmp_path / "data", range(6))
    larger = load(*data, image_size=9).pixels.path
    load(*data)
    assert larger.exists()
    assert holds(empty_cache, pixels_of(X[0]))
    load(*build(tmp_path / "data", range(1, 7)))
    assert not larger.exists()
    assert not holds(empty_cache, pixels_of(X[0]))
    assert holds(empty_cache, pixels_of(X[6]))


def test_the_librarys_own_copy_of_a_hugging_face_folder_goes_too(tmp_path, empty_cache):
    load(*cases.parquet(tmp_path / "data", "ab", label=[0, 1]))
    assert holds(empty_cache, cases.encoded("a"))
    load(*cases.parquet(tmp_path / "data", "bc", label=[0, 1]))
    assert not holds(empty_cache, cases.encoded("a"))


def test_what_another_run_is_using_stays_until_it_ends(tmp_path):
    old = load(*in_folders(tmp_path / "data", range(4))).pixels.path
    (ours,) = old.parent.glob(f"*{generations.LEASE}")
    assert generations._is_in_use(old.parent)
    with FileLock(ours.with_stem("another")):
        load(*in_folders(tmp_path / "data", range(5)))
        assert old.exists()
    load("folder", tmp_path / "data", {})
    assert not old.exists()


def test_other_datasets_stay_until_they_are_gone_themselves(tmp_path, empty_cache):
    first, second = (write_images(tmp_path / name, f"a/{name}.png", "b/2.png") for name in "xy")
    load("folder", first, {})
    load("folder", second, {})
    assert holds(empty_cache, pixels_of(noise("a/x.png")))
    shutil.rmtree(first)
    load("folder", second, {})
    assert not holds(empty_cache, pixels_of(noise("a/x.png")))


@pytest.mark.parametrize(
    ("setting", "side"),
    [("seed=0", 224), ("space.sizes=[96,64]", 96), ("space=resnet", 64), ("baseline=fedavg", 224)],
)
def test_images_are_stored_as_large_as_the_largest_candidate_takes_them(setting, side):
    assert support.composed("experiment=sites", setting)["dataset"]["image_size"] == side
