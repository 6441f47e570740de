"""No class is made of unlabelled images, or of another site's name for the same thing."""

import re
import shlex

import numpy as np
import pytest

import fednas
from fednas.config.settings import Settings
from fednas.data.labels.class_names import require_matching_classes
from fednas.errors import FedNASError
from tests import support
from tests.data import cases
from tests.data.cases import X, reader
from tests.data.samples import write_images
from tests.data.test_leaks import load

KINDS = ["folder", "table", "npz", "huggingface", "tensors"]


def dataset(kind, folder, north, south):
    """Three images of each class that a site has."""
    rows = [(site, name) for site, names in (("north", north), ("south", south)) for name in names]
    sites, labels = map(np.array, zip(*rows * 3, strict=True))
    pixels = X[: len(labels)]
    if kind == "npz":
        return cases.npz(folder, x=pixels, y=labels, client=sites)
    if kind == "huggingface":
        return cases.parquet(folder, range(len(labels)), label=labels, client=sites)
    if kind == "tensors":
        pixels = pixels.transpose(0, 3, 1, 2)
        return cases.tensors({s: (pixels[sites == s], labels[sites == s]) for s in set(sites)})
    paths = [f"{site}/{name}/{n}.png" for n, (site, name) in enumerate(rows * 3)]
    write_images(folder, *paths)
    lines = [",".join([path, *path.split("/")[:2]]) for path in paths]
    return (
        cases.table(folder, ["path,client,label", *lines])
        if kind == "table"
        else (kind, folder, {})
    )


def offered(message):
    """The settings that a message offers, as a shell and the command line read them."""
    settings = [shlex.split(text)[0] for text in re.findall(r"'dataset\.rename=\{.*?\}'", message)]
    return [support.settings("dataset=folder", setting).dataset.rename for setting in settings]


@pytest.mark.parametrize("kind", KINDS)
def test_unlabelled_images_are_left_out_and_counted_unless_they_are_a_class(kind, tmp_path):
    data = dataset(kind, tmp_path / "data", ["cat", "no_label", "dog"], ["Unlabeled", "cat"])
    images = load(*data)
    assert (images.classes, len(images.train), len(images.pixels.open())) == (("cat", "dog"), 9, 9)
    (warning,) = images.warnings
    assert warning.startswith("Left out 6 images that have no label")
    assert len(load(*data, rename=offered(warning)[0]).classes) == 4


@pytest.mark.parametrize("kind", KINDS)
def test_names_that_nearly_match_are_refused_with_settings_that_merge_or_keep(kind, tmp_path):
    data = dataset(
        kind, tmp_path / "data", ["dog", "guitar", "house"], ["dogs", "guitar", "2_house"]
    )
    with pytest.raises(FedNASError, match="'dogs' in 'south' and 'dog' in 'north'") as refusal:
        load(*data)
    merge, keep = offered(str(refusal.value))
    images = load(*data, rename=merge)
    assert images.classes == ("dog", "guitar", "house")
    assert np.bincount(images.train.labels).tolist() == [6, 6, 6]
    assert len(load(*data, rename=keep).classes) == 5


@pytest.mark.parametrize(
    ("north", "south", "passes"),
    [
        ("Box", "boxes", False),
        ("puppy", "Puppies", False),
        ("tumor", "tumour", False),
        ("1. benign", "02-benign", False),
        ("dog", "2_dogs", False),
        ("no finding", "No_Finding", True),
        ("horse", "house", True),
        ("typical", "atypical", True),
        ("grade1", "grade12", True),
        ("1a", "2a", True),
        ("glass glasses", "glass", True),
        ("1_star 2_star", "3_star", True),
    ],
)
def test_what_counts_as_nearly_the_same(north, south, passes):
    sites = {"north": ["other", *re.split(r" (?=glass|2_)", north)], "south": ["other", south]}
    if passes:
        require_matching_classes(sites)
    else:
        with pytest.raises(FedNASError, match="nearly the same"):
            require_matching_classes(sites)


def test_of_three_spellings_the_offered_settings_settle_all():
    sites = {"a": ["dog", "cat"], "b": ["dogs", "cat"], "c": ["1_dogs", "cat"]}
    with pytest.raises(FedNASError) as refusal:
        require_matching_classes(sites, (("hound, small", "dogs"),))
    merge, keep = offered(str(refusal.value))
    assert dict(merge) == dict.fromkeys(["1_dogs", "dogs", "hound, small"], "dog")
    require_matching_classes(sites, keep)


def test_a_site_that_shares_no_class_is_refused_unless_that_is_meant():
    sites = {"north": ["dog", "house"], "south": ["0", "1"], "west": ["dog"]}
    with pytest.raises(
        FedNASError, match=r"share no class.*\n  'south' has '0', '1'.\nIf"
    ) as refusal:
        require_matching_classes(sites, may_be_disjoint=True)
    require_matching_classes(sites, offered(str(refusal.value))[0])
    require_matching_classes({"north": ["0", "1"], "south": ["2", "3"]})
    with pytest.raises(FedNASError, match="share no class"):
        require_matching_classes({"north": ["dog"], "south": ["Hund"]})


def test_a_test_split_may_not_spell_a_class_its_own_way(tmp_path):
    names = [
        "train/cat/1.png",
        "train/dog/2.png",
        "test/cat/3.png",
        "test/cat/4.png",
        "test/dogs/5.png",
    ]
    with pytest.raises(FedNASError, match="'dogs' in 'test' and 'dog' in 'train'"):
        load("folder", write_images(tmp_path / "data", *names), {})


def test_a_real_site_takes_the_whole_studys_setting_where_a_simulation_refuses_a_typo(tmp_path):
    dataset("folder", tmp_path / "data", ["dog", "007"], ["Dogs", "007"])
    rename = support.settings("dataset=folder", "dataset.rename={dogs:dog,007:7}").dataset.rename
    for site in ("north", "south"):
        images = reader("folder", tmp_path / "data" / site, rename=rename).load(one_site=True)
        assert images.classes == ("7", "dog")
    with pytest.raises(FedNASError, match="there is no class 'dgos'"):
        load("folder", tmp_path / "data", {"rename": "{dgos:dog}"})
    for text in ("dogs:dog", "{dogs}", "{a:b,a:c}"):
        with pytest.raises(FedNASError, match=r"dataset\.rename="):
            support.settings("dataset=folder", f"dataset.rename={text}")


def test_the_python_api_takes_a_mapping_and_the_run_reopens(tmp_path):
    pixels = X.transpose(0, 3, 1, 2)
    clients = {
        "n": (pixels[:20], ["a: b", "dog"] * 10),
        "s": (pixels[20:40], ["a: b", "dogs"] * 10),
    }
    quiet = "baseline=fedavg", "rounds=1", "executor=inline", "logger=none", "report=false"
    rename = {"rename": {"dogs": "dog", "a: b": "cat"}}
    run = fednas.run(*quiet, clients=clients, dataset=rename, out=tmp_path / "run")
    assert run.results["classes"] == ["cat", "dog"]
    assert Settings.checked(run.config).dataset.rename == (("a: b", "cat"), ("dogs", "dog"))
