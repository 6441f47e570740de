"""Labels that would make a run learn or score another task than the one that its user means."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from decimal import Decimal

import numpy as np

from fednas.data.annotations import Annotations
from fednas.data.faults import listed, some, warn
from fednas.data.images import positions_by_name
from fednas.data.reader import Reader

ONE_LABEL = (
    "An image has one label. Keep the images that have just one, or ask a question with one "
    "answer, such as whether a certain finding is present."
)
NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,3})?")
LIST_MARKS, JOINING_MARKS = "|;,", "+/& "  # the latter occur in ordinary names too

Advice = Callable[[int], str]  # on where the image at this position got its label


def chosen_rows(reader: Reader, annotations: Annotations, advice: Advice) -> np.ndarray:
    """`limit` of the training images and all the others, once their labels have been checked."""
    trained = annotations.splits == "train"
    train = annotations[trained]
    within = np.flatnonzero(trained)[reader.within_limit(train.labels, train.owners)]
    rows = np.union1d(within, np.flatnonzero(~trained))
    _check_combinations(reader, annotations.classes)
    _warn_of_spellings("classes", annotations.classes)
    for kind, names in (("clients", annotations.owners), ("groups", annotations.groups)):
        _warn_of_spellings(kind, () if names is None else names)
    check_training(reader, annotations, rows, advice)
    return rows


def check_training(
    reader: Reader, annotations: Annotations, rows: np.ndarray, advice: Advice
) -> None:
    """Whether the training images among these rows can teach what the others are scored on."""
    labels, splits, classes = annotations.labels, annotations.splits, annotations.classes
    train = rows[splits[rows] == "train"]
    taught, at_hand = np.unique(labels[train]), np.unique(labels[splits == "train"])

    def remedy(row: int) -> str:
        limited = reader.limit and len(taught) < len(at_hand)
        return f"{'Raise dataset.limit. ' if limited else ''}{advice(row)}".strip()

    if len(taught) == 1:
        reader.refuse(
            f"Every training image has the class {classes[taught[0]]!r}. A classifier needs two "
            f"or more. {remedy(train[0])}"
        )
        return
    for split, name in (("val", "validation"), ("test", "test")):
        held = rows[splits[rows] == split]
        if len(strays := held[~np.isin(labels[held], taught)]):
            fault = (
                f"{len(strays):,} of the {len(held):,} {name} images have a class that no "
                f"training image has: {some(classes[each] for each in set(labels[strays]))}."
            )
            if 2 * len(strays) >= len(held):
                reader.refuse(f"{fault} The score would be meaningless. {remedy(strays[0])}")
            else:
                warn(f"{fault} They will count as mistakes.")


def _check_combinations(reader: Reader, classes: Collection[str]) -> None:
    """A mark alone proves nothing, as in "Carcinoma, NOS". The other labels must bear it out."""
    for mark in LIST_MARKS + JOINING_MARKS:
        parts = {name: _parts(name, mark) for name in classes}
        if any(len(set(each)) < len(each) for each in parts.values()):
            continue  # such as Gleason's 3+3: no list names a label twice
        sets = {name: frozenset(each) for name, each in parts.items() if each}
        times, words = Counter(sets.values()), frozenset().union(*sets.values())
        several = {name: each for name, each in sets.items() if len(each) > 1}
        alone = {word for word in words if frozenset([word]) in times}
        joined = [name for name, each in several.items() if each <= alone]
        reordered = [name for name, each in several.items() if times[each] > 1]
        longer = [n for n, s in several.items() if s & alone or any(s - {w} in times for w in s)]
        if mark == ",":  # which may be a decimal point
            evident = [name for name in joined + reordered if not NUMBER.fullmatch(name)]
        else:
            evident = longer + reordered if mark in LIST_MARKS else []
        abundant = len(times) > len(words) and 3 * len(longer) >= len(times)
        if evident or abundant:
            reader.refuse(
                f"Some labels list several classes: {some(evident or longer)}. {ONE_LABEL}"
            )
            return
        if joined:
            warn(f"These join other labels, and count as classes of their own: {some(joined)}.")


def _parts(name: str, mark: str) -> list[str]:
    """Also of a list as Python or JSON writes it."""
    return [part for each in name.split(mark) if (part := each.strip(" []{}'\""))]


def _warn_of_spellings(kind: str, names: Iterable[str]) -> None:
    distinct = np.array(sorted(set(names) - {""}), dtype=object)
    folded = np.array([plainly(name) for name in distinct], dtype=object)
    alike = (distinct[found] for found in positions_by_name(folded).values() if len(found) > 1)
    if lines := [" and ".join(map(repr, spellings)) for spellings in alike]:
        message = f"These count as different {kind}. If they are the same, spell them alike."
        if kind == "groups":  # patients' ids stay out of the results
            warn(message, lines)
        else:
            warn(f"{message}\n{listed(lines, '  ')}")


def plainly(name: str) -> str | Decimal:
    """Without what typing, word processors and spreadsheets vary. A number is its value."""
    text = unicodedata.normalize("NFKD", name).casefold().strip()
    text = {"true": "1", "false": "0"}.get(text, text)
    if NUMBER.fullmatch(text):
        return Decimal(text.replace(",", "."))
    # A hyphen counts at either end and between digits, as in B- and 1-2.
    text = re.sub(r"(?<=[^\W\d])[-_]+(?=\w)|(?<=\w)[-_]+(?=[^\W\d])", "", text)
    return re.sub(r"[\s'’\u0300-\u036f]|\.$", "", text)
