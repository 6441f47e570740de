"""Recognises names of classes, sites and groups that are one name spelled in several ways.

A "key" is a name that `normalise_name` has normalised. Names with the same key are the same name.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from itertools import chain

import numpy as np

from fednas.data.faults import format_names
from fednas.data.images import natural_order
from fednas.errors import FedNASError

NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,3})?")
SPREADSHEET_ERROR = re.compile(r"#(N/?[AVDB]|[A-ZÄ/0_]+[!?])")  # #N/A, #DIV/0! and translations
NO_LABEL = frozenset({"nan", "na", "n/a", "none", "null", "?"})
# With this many letters in both cases, A and a are two classes of handwriting, and not a typo.
ALPHABET = 10
NORMALISING_RULES = (
    (r"^([+-]?[0-9]+)[.,]00?$", r"\1"),  # 1.0, but not 1.000, which may be a thousand
    (r"^([+-]?[0-9]+),([0-9]{1,2})$", r"\1.\2"),
    (r"(?<=[0-9])[\s_–-]+(?=[0-9])", ":"),  # 1-2 is not 12
    (r"(?<=[^\W_])( [–-] |[–-]+)(?=[^\W_])", ""),  # a hyphen counts at either end, as in B-
    (r"[\s_'’]|(?<![0-9])\.(?![0-9])|\.$", ""),
)


def normalise_name(name: str) -> str:
    """Normalise a name's case and separators, so that "Site_A" and "site a" are equal.

    A name that consists only of separators keeps them.
    """
    folded = unicodedata.normalize("NFC", name).casefold().strip()
    text = folded
    for pattern, replacement in NORMALISING_RULES:
        text = re.sub(pattern, replacement, text)
    return text or folded


@lru_cache
def parse_yes_no(cell: str) -> bool | None:
    """Read a table's cell as yes or no, or give None if it is neither, as -1 is.

    1, true, yes, y and x mean yes. 0, false, no, n and an empty cell mean no.
    """
    value = _as_number_or_text(normalise_name(cell))
    if value in (1, "yes", "y", "x"):
        return True
    if value in (0, "no", "n", ""):
        return False
    return None


def merge_classes(lists: Iterable[Iterable[str]]) -> tuple[tuple[str, ...], dict[str, int]]:
    """Combine lists of class names into one, in which each class has a single spelling.

    Args:
        lists: The class names of each source, such as each site.

    Returns:
        The classes in natural order, and the class number of every name in `lists`.
    """
    names = set(chain.from_iterable(lists))
    letters = {name for name in names if len(name) == 1}
    in_both_cases = sum(letter.isupper() and letter.lower() in names for letter in letters)
    case_sensitive = letters if in_both_cases >= ALPHABET else set()
    spelling_of = _choose_spellings(names - case_sensitive, "classes", _as_number_or_text)
    spelling_of |= {letter: letter for letter in case_sensitive}
    classes = tuple(sorted(set(spelling_of.values()), key=natural_order))
    _refuse_missing_value_labels(classes)
    label_of = {name: label for label, name in enumerate(classes)}
    return classes, {name: label_of[spelling] for name, spelling in spelling_of.items()}


def _refuse_missing_value_labels(classes: Sequence[str]) -> None:
    """Refuse class names that may stand for a missing label: #N/A, or NaN or -1 among numbers."""
    name_of = {normalise_name(name): name for name in classes}
    numbers = {key for key in name_of if NUMBER.fullmatch(key)}
    words = name_of.keys() - numbers
    doubtful = [name for name in classes if SPREADSHEET_ERROR.fullmatch(name)]
    if len(numbers) > 1 and words <= NO_LABEL:
        doubtful += [name_of[key] for key in words]
    if {"-1", "0", "1"} <= numbers and "-2" not in numbers:
        doubtful.append(name_of["-1"])
    if doubtful:
        raise FedNASError(
            f"The label {format_names(doubtful)} may be a class, or may mark images that have "
            "none. Give it a name, remove those images, or leave out their split with "
            "dataset.ignore=[test]."
        )


def unify_spellings(names: np.ndarray | Sequence[str], kind: str) -> np.ndarray:
    """Return the names as an array in which all spellings of one name are the same.

    Args:
        names: Each image's site or group.
        kind: "sites" or "groups", for the error about names that may or may not be the same.
    """
    values = np.array(names, dtype=object)
    distinct = {name for name in values if isinstance(name, str)}
    spelling_of = _choose_spellings(distinct, kind, _strip_accents)
    return np.array([spelling_of.get(name, name) for name in values], dtype=object)


def _choose_spellings(
    names: set[str], kind: str, loose_key: Callable[[str], object]
) -> dict[str, str]:
    """Map each name to the shortest spelling that has its key, preferring lower case.

    The choice goes by the names alone, so that sites which hold different images agree on it.

    Args:
        names: All spellings that occur.
        kind: What they name, in the plural, for an error.
        loose_key: Normalises a key further, such as by dropping accents. Names that agree only
            after that are ambiguous, and are refused.
    """
    best_first = sorted(names, key=lambda name: (len(name), name.swapcase()))
    key_of = {name: normalise_name(name) for name in best_first}
    best_by_key = {key: name for name, key in reversed(key_of.items())}
    loosely_equal = defaultdict(list)
    for name in best_by_key.values():
        loosely_equal[loose_key(normalise_name(_repair_encoding(name)))].append(name)
    for spellings in loosely_equal.values():
        if len(spellings) > 1:
            raise FedNASError(
                f"These {kind} may be one or several: {format_names(spellings)}. Spell them alike, "
                "or give them clearly different names."
            )
    return {name: best_by_key[key] for name, key in key_of.items()}


def _repair_encoding(name: str) -> str:
    """Repair UTF-8 that was read as Windows-1252, so that "ZÃ¼rich" becomes "Zürich".

    Both occur where tables of two encodings were joined. Any other name is returned as it is.
    """
    with suppress(UnicodeError):
        return name.encode("cp1252").decode()
    return name


def _strip_accents(key: str) -> str:
    """Remove the accents from a name's letters, so that "zürich" becomes "zurich"."""
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", key))


def _as_number_or_text(key: str) -> object:
    """Convert a key to a Decimal if it is a number, true or false, and else drop its accents.

    A number with a leading zero, such as 007, is an id and stays text.
    """
    key = {"true": "1", "false": "0"}.get(key, key)
    is_number = NUMBER.fullmatch(key) and not re.match("0[0-9]", key)
    return Decimal(key.replace(",", ".")) if is_number else _strip_accents(key)
