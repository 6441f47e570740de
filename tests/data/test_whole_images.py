"""No part of an image, and no frame of a volume, is lost unasked."""

import json
import re
import tracemalloc

import numpy as np
import pytest

import fednas
from fednas.data.files import dicom
from fednas.data.files.decode import decode
from fednas.data.files.scale import Decoding
from fednas.errors import FedNASError
from tests import support
from tests.data import cases
from tests.data.cases import X, Y
from tests.data.samples import noise, save, write, write_dicom, write_frames, write_images
from tests.data.test_leaks import load
from tests.data.test_stored import QUICK

# Three times as wide as high, with a mark at the left end.
WIDE = np.tile(X[:24, ..., :1] // 8, (1, 1, 3, 3))
WIDE[:, :, :6] += 200
VOLUMES = X[:20, ..., 0].reshape(4, 5, 8, 8)


def wide_files(folder):
    for n, image in enumerate(WIDE):
        save(folder / f"{Y[n]}/{n}.png", image)
    return "folder", folder, {}


@pytest.mark.parametrize(
    "build",
    [
        wide_files,
        lambda folder: cases.npz(folder, x=WIDE, y=Y[:24]),
        lambda folder: cases.tensors({"n": (WIDE.transpose(0, 3, 1, 2), Y[:24])}),
    ],
)
def test_a_wide_image_is_kept_whole_but_for_a_stored_run(build, tmp_path):
    data = build(tmp_path / "data")
    whole, cropped = load(*data).pixels, load(*data, decoding=3).pixels
    assert (whole.decoding.fit, cropped.decoding.fit) == ("stretch", "crop")
    assert whole.open()[..., 0].min() >= 200 > cropped.open().max()


def test_a_model_and_the_manuals_example_prepare_an_image_as_training_did(
    tmp_path, monkeypatch, backbones
):
    monkeypatch.chdir(tmp_path)
    _, root, _ = wide_files(tmp_path / "data")
    own = "dataset=folder", f"dataset.root={root}", "dataset.image_size=12", "partition.clients=1"
    run = support.run("run", *backbones, *own, "mode=global", "rounds=0", "search.pick=largest")
    model = fednas.load_model(run)
    steps = model.card.preprocessing
    assert steps.stored == (12, 12) != steps.size
    trained_on = load("folder", root, {"image_size": 12}).pixels.open()[:1]
    expected = model.preprocess(trained_on).numpy()
    assert np.array_equal(model.preprocess(save(tmp_path / "seven.png", WIDE[0])), expected)
    assert np.array_equal(model.preprocess(WIDE[:1].transpose(0, 3, 1, 2)), expected)

    write(tmp_path / "runs/digits/export/model.json", json.dumps(model.card.stored()))
    manual = (support.REPOSITORY / "docs/export.md").read_text(encoding="utf-8")
    example = re.search(r"## Without FedNAS\s+```python(.*?)\nsession =", manual, re.DOTALL)[1]
    exec(example, variables := {})
    np.testing.assert_allclose(variables["images"], expected, atol=1.01 / 255 / min(steps.std))


def volumes(folder, kind):
    if kind == "npz":
        return cases.npz(folder, x=VOLUMES, y=[0, 0, 1, 1])
    for n, volume in enumerate(VOLUMES):
        path = folder / f"{n // 2}/{n}.{kind}"
        if kind == "dcm":
            write_dicom(path, volume)
        else:
            write_frames(path, volume, lossless=True)
    return "folder", folder, {}


@pytest.mark.parametrize("kind", ["gif", "tif", "png", "webp", "dcm", "npz"])
def test_volumes_are_refused_until_a_frame_is_chosen(kind, tmp_path):
    data = volumes(tmp_path / "data", kind)
    with pytest.raises(FedNASError, match=r"dataset\.frame=middle"):
        load(*data)
    for frame, index in (("first", 0), ("middle", 2), (4, 4)):
        assert np.array_equal(load(*data, frame=frame).pixels.open()[:, 0], VOLUMES[:, index])
    with pytest.raises(FedNASError, match="counts from 0, and it has 5 frames"):
        load(*data, frame=5)


def test_a_frame_of_dicom_has_its_own_window(tmp_path):
    from pydicom import Dataset

    groups = [Dataset(), Dataset()]
    for group, centre in zip(groups, (1000, 50), strict=True):
        group.FrameVOILUTSequence = [window := Dataset()]
        window.WindowCenter, window.WindowWidth = centre, 20
    stored = np.full((2, 8, 8), 100, np.uint16)
    path = write_dicom(tmp_path / "1.dcm", stored, PerFrameFunctionalGroupsSequence=groups)
    levels = [decode(path, None, None, Decoding(4, frame=n)).pixels.max() for n in (0, 1)]
    assert levels == [0, 255]


def test_previews_and_one_stray_animation_still_read(tmp_path):
    root, photo = tmp_path / "data", noise("photo", 16)
    write_frames(root / "a/1.tif", [X[0, :4, :4], X[1]])  # the preview comes first
    write_frames(root / "a/2.tif", [X[2], X[3, :4, :4]])
    write_frames(root / "b/3.jpg", [photo, photo[::2, ::2]], format="MPO")
    write_frames(root / "b/4.gif", VOLUMES[0])
    images = load("folder", root, {})
    assert np.array_equal(images.pixels.open()[:2], X[1:3].transpose(0, 3, 1, 2))
    assert images.warnings == ("Read only the first frame of 1 files that have several.",)


def test_a_model_reads_the_frame_that_it_was_trained_on_or_refuses_a_volume(tmp_path):
    for n in range(24):
        write_frames(tmp_path / f"data/{n % 2}/{n}.tif", X[3 * n : 3 * n + 3])
    own = "dataset=folder", f"dataset.root={tmp_path / 'data'}", "partition=iid"
    model = fednas.load_model(support.run(tmp_path / "run", *QUICK, *own, "dataset.frame=middle"))
    volume = tmp_path / "data/0/0.tif"
    assert np.array_equal(model.preprocess(volume), model.preprocess(X[1:2].transpose(0, 3, 1, 2)))
    steps = model.card.preprocessing.model_copy(update={"frame": None})
    model.card = model.card.model_copy(update={"preprocessing": steps})
    with pytest.raises(FedNASError, match="it has 3 frames"):
        model.predict(volume)


def test_pictures_in_a_format_that_is_not_read_are_refused(tmp_path):
    root = write_images(tmp_path / "data", "a/1.png", "a/1.mov", "b/2.png", "c/3.HEIC")
    with pytest.raises(FedNASError, match=r'(?s)1 files hold.*"dataset\.ignore=\[\*\.heic\]"'):
        load("folder", root, {})
    assert load("folder", root, {"ignore": "*.heic"}).classes == ("a", "b")


def test_a_dicom_file_that_inflates_hugely_is_refused_before_it_fills_memory(tmp_path, monkeypatch):
    import pydicom

    def deflated(path, stored):
        scan = pydicom.dcmread(write_dicom(path, stored))
        scan.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
        scan.save_as(path)
        return path

    monkeypatch.setattr(dicom, "SMALL_BYTES", 100_000)
    monkeypatch.setattr(dicom, "INFLATED_AT_ONCE", 100)
    sound = deflated(tmp_path / "data/a/1.dcm", VOLUMES[0, 0])
    assert np.array_equal(decode(sound, None, None, Decoding(4)).pixels[0], VOLUMES[0, 0])
    deflated(tmp_path / "data/b/2.dcm", np.zeros((4000, 4000), np.uint8))
    tracemalloc.start()
    try:
        with pytest.raises(FedNASError, match=r"2\.dcm: it inflates to more than"):
            load("folder", tmp_path / "data", {})
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()
