from string import ascii_letters

import pytest

from fednas.data.faults import recorded_warnings, set_temporarily
from fednas.data.folder import Folder
from fednas.data.labels.annotations import Annotations, Entry
from fednas.data.labels.spelling import merge_classes, unify_spellings
from fednas.errors import FedNASError
from tests.data.cases import loaded
from tests.data.samples import write, write_images


def said(train, test=(), owners="", **options):
    entries = [Entry(None, label, owners[n : n + 1]) for n, label in enumerate(train)]
    entries += [Entry(None, label, split="test") for label in test]
    reader = Folder(image_size=8, **options)
    with set_temporarily(recorded_warnings, []) as warnings:
        Annotations.from_entries(reader, entries).select_rows(reader, lambda row: f"See {row}.")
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
    with pytest.raises(FedNASError, match=r"2 of the 3 test images.*has: 'x'.*See 3"):
        said("01", "0xx")
    assert "1 of the 3 test images have a class that no training image has: 'c'" in said(
        "ab", "abc"
    )
    assert said("abc", "ab") == ""


@pytest.mark.parametrize(
    "spellings",
    [
        ("1", "1.0", "1,00", " 1"),
        ("0,5", "0.5"),
        ("no finding", "No Finding", "No_Finding", "NO-FINDING", "no.finding", "no - finding"),
        ("grade2", "grade 2", "Grade-2"),
        ("1-2", "1_2"),
        ("m", "M"),
        ("Ann's", "Ann’s."),
    ],
)
def test_spellings_of_one_name_are_one_in_any_order_and_number(spellings):
    for given in (spellings, spellings[::-1] + spellings[-1:] * 9):
        classes, index = merge_classes([given[:1], ["z"], given[1:]])
        assert (classes, set(map(index.get, given))) == ((spellings[0], "z"), {0})
        assert set(unify_spellings(given, "sites")) == {spellings[0]}


@pytest.mark.parametrize(
    "names",
    [
        ["007", "7"],
        ["1-2", "12", "1.2"],
        ["B", "B+", "B-"],
        ["-1", "1"],
        ["-2", "-1", "0", "1"],
        ascii_letters,
    ],
)
def test_different_names_stay_apart(names):
    assert set(merge_classes([names])[0]) == set(names)


@pytest.mark.parametrize(
    "names",
    [
        ["-1.0", "0", "1"],
        ["0", "1", "nan"],
        ["cyst", "#N/A"],
        ["1", "1.000"],
        ["1000", "1e3"],
        ["1", "TRUE"],
        ["melanome", "mélanome"],
    ],
)
def test_what_may_be_either_is_refused(names):
    with pytest.raises(FedNASError, match=r"may be (one or several|a class, or)"):
        said(names)
    assert said(names, decoding=2) == ""


def test_readers_merge_spellings_unless_the_classes_are_declared(tmp_path):
    images = loaded("spellings", tmp_path / "data")
    assert (images.classes, images.warnings) == (("benign", "cyst", "no finding"), ())
    assert sorted(images.train.labels) == [0] * 10 + [1] * 10 + [2] * 10
    assert loaded("spellings_in_tensors", tmp_path).classes == ("clear", "cyst")
    assert loaded("declared_classes", tmp_path).classes == ("a", "unseen", "A")
    assert merge_classes([["10", "2", "02"]]) == (("02", "2", "10"), {"02": 0, "2": 1, "10": 2})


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
        ["baseball", "bat", "baseball bat", "cat", "dog"],
        ["adenoma", "tubular adenoma", "villous adenoma"],
        ["joker", *(f"{rank} of {suit}" for rank in "2345" for suit in ("clubs", "hearts"))],
    ],
)
def test_ordinary_names_pass_without_a_word(labels):
    assert said(labels) == ""
