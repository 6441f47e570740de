"""Names of classes, sites and groups that are one name, spelled in several ways."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache

import numpy as np

from fednas.data.faults import some
from fednas.data.images import natural_order
from fednas.errors import FedNASError

NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,3})?")
SPREADSHEET_ERROR = re.compile(r"#(N/?[AVDB]|[A-ZÄ/0_]+[!?])")  # #N/A, #DIV/0! and translations
NO_LABEL = frozenset({"nan", "na", "n/a", "none", "null", "?"})
ALPHABET = 10  # so many letters in both cases are classes of handwriting, and no slips
RULES = (
    (r"^([+-]?[0-9]+)[.,]00?$", r"\1"),  # 1.0, but not 1.000, which may be a thousand
    (r"^([+-]?[0-9]+),([0-9]{1,2})$", r"\1.\2"),
    (r"(?<=[0-9])[\s_–-]+(?=[0-9])", ":"),  # 1-2 is not 12
    (r"(?<=[^\W_])( [–-] |[–-]+)(?=[^\W_])", ""),  # a hyphen counts at either end, as in B-
    (r"[\s_'’]|(?<![0-9])\.(?![0-9])|\.$", ""),
)


def plain(name: str) -> str:
    """Without its letter case and separators."""
    text = name = unicodedata.normalize("NFC", name).casefold().strip()
    for pattern, replacement in RULES:
        text = re.sub(pattern, replacement, text)
    return text or name


@lru_cache
def is_yes(cell: str) -> bool | None:
    """None for what is neither yes nor no, such as -1 for "uncertain"."""
    value = _value(plain(cell))
    return True if value in (1, "yes", "y", "x") else False if value in (0, "no", "n", "") else None


def merge_classes(lists: Iterable[Iterable[str]]) -> tuple[tuple[str, ...], dict[str, int]]:
    """The classes in order, and the index of every name that is given, such as by each site."""
    names = {name for each in lists for name in each}
    paired = sum(len(name) == 1 and name.isupper() and name.lower() in names for name in names)
    letters = {name for name in names if len(name) == 1 and paired >= ALPHABET}
    chosen = _spellings(names - letters, "classes", _value) | {name: name for name in letters}
    classes = tuple(sorted(set(chosen.values()), key=natural_order))
    keys = {plain(name): name for name in classes}
    numbers = {key for key in keys if NUMBER.fullmatch(key)}
    odd = [name for name in classes if SPREADSHEET_ERROR.fullmatch(name)]
    if len(numbers) > 1 and keys.keys() - numbers <= NO_LABEL:
        odd += [keys[key] for key in keys.keys() - numbers]
    if {"-1", "0", "1"} <= numbers and "-2" not in numbers:
        odd.append(keys["-1"])
    if odd:
        raise FedNASError(
            f"The label {some(odd)} may be a class, or may mark images that have none. Give it a "
            "name, remove those images, or leave out their split with dataset.ignore=[test]."
        )
    index = {name: place for place, name in enumerate(classes)}
    return classes, {name: index[spelled] for name, spelled in chosen.items()}


def respelled(names: np.ndarray | Sequence[str], kind: str) -> np.ndarray:
    """The names of sites or of groups, each in one spelling."""
    given = np.array(names, dtype=object)
    chosen = _spellings({name for name in given if isinstance(name, str)}, kind, _unaccented)
    return np.array([chosen.get(name, name) for name in given], dtype=object)


def _spellings(names: set[str], kind: str, loosely: Callable[[str], object]) -> dict[str, str]:
    """The choice goes by the names alone, so that sites which hold other images agree on it."""
    keys = {name: plain(name) for name in sorted(names, key=lambda n: (len(n), n.swapcase()))}
    chosen = {key: name for name, key in reversed(keys.items())}
    alike = defaultdict(list)
    for name in chosen.values():
        alike[loosely(plain(_unmangled(name)))].append(name)
    if unclear := [each for each in alike.values() if len(each) > 1]:
        raise FedNASError(
            f"These {kind} may be one or several: {some(unclear[0])}. Spell them alike, or give "
            "them clearly different names."
        )
    return {name: chosen[key] for name, key in keys.items()}


def _unmangled(name: str) -> str:
    """Where tables of two encodings were joined, "Zürich" also occurs as "ZÃ¼rich"."""
    with suppress(UnicodeError):
        return name.encode("cp1252").decode()
    return name


def _unaccented(key: str) -> str:
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", key))


def _value(key: str) -> object:
    """A number with a leading zero is an id."""
    key = {"true": "1", "false": "0"}.get(key, key)
    counts = NUMBER.fullmatch(key) and not re.match("0[0-9]", key)
    return Decimal(key.replace(",", ".")) if counts else _unaccented(key)
