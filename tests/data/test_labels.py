import pytest

from fednas.data.annotations import Annotations
from fednas.data.faults import noting_warnings
from fednas.data.folder import Folder
from fednas.data.labels import chosen_rows
from fednas.errors import FedNASError
from tests.data.samples import write, write_images


def said(train, test=(), **options):
    splits = ["train"] * len(train) + ["test"] * len(test)
    annotations = Annotations.of([*train, *test], options.pop("owners", None), splits=splits)
    with noting_warnings() as warnings:
        chosen_rows(Folder(image_size=8, **options), annotations, lambda row: f"See {row}.")
    return "\n".join(warnings)


def test_training_needs_two_classes():
    with pytest.raises(FedNASError, match=r"Every training image has the class 'a'.*See 0"):
        said("aa", "ab")
    with pytest.raises(FedNASError, match=r"Raise dataset\.limit"):
        said("abab", owners="xxyy", limit=1)


def test_skipping_must_leave_two_classes(tmp_path):
    root = write_images(tmp_path / "data", "a/1.png")
    write(root / "b/1.png", "")
    with pytest.raises(FedNASError, match="Every training image has the class 'a'"):
        Folder(root=str(root), image_size=8, skip_bad=True).read()


def test_a_class_that_is_never_trained_is_refused_where_it_decides_the_score():
    with pytest.raises(FedNASError, match=r"2 of the 3 test images.*has: '-1'.*See 3"):
        said("01", ["0", "-1", "-1"])
    assert "1 of the 3 test images have a class that no training image has: 'c'" in said(
        "ab", "abc"
    )
    assert said("abc", "ab") == ""


@pytest.mark.parametrize(
    "spellings",
    [
        ("1", "1.0"),
        ("007", "7"),
        ("0,5", "0.50"),
        ("1000", "1e3"),
        ("1", "TRUE"),
        ("No Finding", "no_finding"),
        ("grade 2", "grade-2"),
        ("melanome", "mélanome"),
    ],
)
def test_spellings_of_one_label_are_named(spellings):
    assert said([*spellings, "other"]).endswith(" and ".join(map(repr, spellings)))


@pytest.mark.parametrize(
    "labels",
    [
        ["cyst", "solid", "cyst|solid"],
        ["cyst|solid", "solid|cyst", "clear"],
        ["cyst", "cyst; rare", "clear"],
        ["cyst", "solid", "clear", "cyst, solid"],
        ["['cyst']", "['cyst', 'solid']", "['solid']", "[]"],
        ["16", "16 0", "0", "0 5", "5 16", "0 5 16"],
        ["1", "2", "3", "1,2", "2,3"],
        [
            "clear primary",
            "haze primary",
            "clear primary water",
            "haze primary water",
            "clear water",
        ],
    ],
)
def test_labels_that_list_several_classes_are_refused(labels):
    with pytest.raises(FedNASError, match=r"list several classes.*An image has one label"):
        said(labels)
    assert "list several classes" in said(labels, decoding=1)


@pytest.mark.parametrize(
    "labels",
    [
        ["-1", "1", "1.5", "15", "B", "B+", "B-", "1-2", "12"],
        ["Carcinoma", "Carcinoma, NOS", "tench, Tinca tinca"],
        ["0+0", "3+3", "3+4", "4+3", "4+4"],
        ["animal|cat", "animal|dog", "plant|fern"],
        ["adenoma", "tubular adenoma", "villous adenoma"],
        ["joker", *(f"{rank} of {suit}" for rank in "2345" for suit in ("clubs", "hearts"))],
    ],
)
def test_ordinary_names_pass_without_a_word(labels):
    assert said(labels) == ""


def test_one_name_made_of_two_others_draws_a_warning():
    assert "'baseball bat'" in said(["baseball", "bat", "baseball bat", "cat", "dog"])
