"""Reads labels, sites, groups and splits from columns that are arrays, for .npz and Hub data.

`Parts` holds those arrays by split and column name. `Roles` maps "image", "label", "client",
"group" and "split" to the names of the columns that hold them. An `Entry` is one image's values of
those roles, as text. `reader` holds the `dataset.*` settings.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fednas.data.arrays import as_single_labels
from fednas.data.labels.annotations import SPLIT_NAMES, Entry
from fednas.data.labels.columns import Columns, Roles, to_split_names
from fednas.data.listing.walk import make_matcher
from fednas.data.reader import Reader
from fednas.errors import FedNASError

BAD_ROWS_ADVICE = (
    "Correct or remove them, or leave out all of a split, as with dataset.ignore=[test]."
)

Parts = Mapping[str, Mapping[str, Any]]  # each split's arrays, by column


class ArrayColumns(Columns):
    """The `dataset.columns.*` settings of data that is stored as arrays."""

    image: str | None = None

    def parse_parts(
        self, reader: Reader, roles: Roles, parts: Parts, ignored: Callable[[str], bool]
    ) -> list[Entry]:
        """Turn all splits' arrays into one checked entry for each image that is not ignored.

        Args:
            reader: Holds the settings.
            roles: Which columns hold what.
            parts: The arrays, by split and column name.
            ignored: Tells whether `dataset.ignore` leaves out the split of this name.

        Returns:
            The entries. Each one's `source` is its position among the images of all parts.
        """
        # Without a split column, one called "" is made from the parts' names.
        roles = {"split": ("",)} | {role: names for role, names in roles.items() if role != "image"}
        cells, row_names = _concatenate_parts(reader, roles, parts)
        (split_column,) = roles["split"]
        ignored_splits = set(filter(ignored, set(cells[split_column])))
        kept = [row for row, split in enumerate(cells[split_column]) if split not in ignored_splits]
        cells = {name: [column[row] for row in kept] for name, column in cells.items()}
        row_names = [row_names[row] for row in kept]
        entries = self.parse_rows(reader, roles, cells, row_names, BAD_ROWS_ADVICE)
        return [entry._replace(source=kept[entry.source]) for entry in entries]


def _concatenate_parts(
    reader: Reader, roles: Roles, parts: Parts
) -> tuple[dict[str, list[str]], list[str]]:
    """Join the splits' arrays into one table of text, in which the split is a column.

    Returns:
        The cells of each column in `roles`, and a name for each row, such as "train, row 3".
    """
    cells: dict[str, list[str]] = {name: [] for names in roles.values() for name in names}
    row_names = []
    (split_column,) = roles["split"]
    for part, arrays in parts.items():
        texts = {
            name: _column_as_text(arrays[name], name, roles) for name in cells if name in arrays
        }
        count = len(texts[roles["label"][0]])
        if split_column in texts:
            splits = to_split_names(split_column, texts[split_column])
        else:
            splits = [part] * count
        texts[split_column] = splits
        if SPLIT_NAMES[part.lower()] != "train" and "train" in map(str.lower, splits):
            reader.refuse(
                f"{split_column!r} puts images of the split {part!r} in training. Correct it, or "
                "ignore it with dataset.columns.split=null."
            )
        for name, column in cells.items():
            values = texts.get(name, [""] * count)
            if len(values) != count:
                raise FedNASError(
                    f"There are {count:,} labels, but {name!r} has {len(values):,} entries. "
                    "Give one for each image."
                )
            column += values
        row_names += [f"{part}, row {row}" for row in range(count)]
    return cells, row_names


class IgnoredSplits:
    """A test of whether `dataset.ignore` leaves a split out, which remembers if it ever did."""

    def __init__(self, patterns: Sequence[str], synonyms: bool = True) -> None:
        """Prepare the test.

        Args:
            patterns: The glob patterns of `dataset.ignore`.
            synonyms: Whether "val" also matches a split called "validation", and so on.
        """
        self._standard_names = SPLIT_NAMES if synonyms else {}
        self._matches = make_matcher(patterns)
        self._never_matched = bool(patterns)

    def __call__(self, name: str) -> bool:
        """Tell whether a pattern matches this split's name, or this file's path."""
        standard_name = self._standard_names.get(name.lower(), "")
        is_ignored = self._matches(name.split("/")) or self._matches([standard_name])
        if is_ignored:
            self._never_matched = False
        return is_ignored

    def require_a_match(self, reader: Reader) -> None:
        """Have the reader refuse a `dataset.ignore` that has left nothing out so far."""
        if self._never_matched:
            reader.refuse("dataset.ignore leaves nothing out. It takes splits, such as [test].")


def label_advice(position: int) -> str:
    """Tell the user what to check if labels look wrong. It is alike for every image's position."""
    return "Check dataset.columns.label, or leave out a split with dataset.ignore=[test]."


def cell_text(value: Any) -> str:
    """Convert one array element to text. 3.0 becomes "3", and None and NaN become ""."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None or value != value else str(value)


def _column_as_text(column: Any, name: str, roles: Roles) -> Sequence[str]:
    """Check that an array has one value for each image, and convert those to text.

    Args:
        column: The array.
        name: Its column name.
        roles: Tells whether it is the label column, which may also hold one-hot rows.
    """
    is_label = roles["label"] == (name,)
    values = as_single_labels(column, f"The labels in {name!r}") if is_label else np.asarray(column)
    if values.shape[1:] not in ((), (1,)) or not values.ndim:
        raise FedNASError(f"{name!r} has shape {values.shape}. Give one value for each image.")
    texts = list(map(cell_text, values.reshape(-1).tolist()))
    if is_label and values.dtype.kind == "f":
        fractions = [text for text in texts if "." in text]
        if fractions:
            raise FedNASError(
                f"The labels in {name!r} include {fractions[0]}. Give whole numbers, or names."
            )
    return texts
