"""What the readers share whose columns are arrays, kept apart by split."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fednas.data.arrays import single_labels
from fednas.data.labels.annotations import SPLIT_NAMES, Entry
from fednas.data.labels.columns import Columns, Roles, split_names
from fednas.data.listing.walk import matcher
from fednas.data.reader import Reader
from fednas.errors import FedNASError

FIX = "Correct or remove them, or leave out all of a split, as with dataset.ignore=[test]."

Parts = Mapping[str, Mapping[str, Any]]  # each split's arrays, by column


class ArrayColumns(Columns):
    image: str | None = None

    def of_parts(
        self, reader: Reader, roles: Roles, parts: Parts, ignored: Callable[[str], bool]
    ) -> list[Entry]:
        """An entry's source is its position among the images of all parts."""
        roles = {"split": ("",)} | {role: its for role, its in roles.items() if role != "image"}
        cells: dict[str, list[str]] = {name: [] for names in roles.values() for name in names}
        places, (split,) = [], roles["split"]
        for part, arrays in parts.items():
            texts = {name: _texts(arrays[name], name, roles) for name in cells if name in arrays}
            count = len(texts[roles["label"][0]])
            texts[split] = split_names(split, texts[split]) if split in texts else [part] * count
            if SPLIT_NAMES[part.lower()] != "train" and "train" in map(str.lower, texts[split]):
                reader.refuse(
                    f"{split!r} puts images of the split {part!r} in training. Correct it, or pass "
                    "it over with dataset.columns.split=null."
                )
            for name, column in cells.items():
                if len(values := texts.get(name, [""] * count)) != count:
                    raise FedNASError(
                        f"There are {count:,} labels, but {name!r} has {len(values):,} entries. "
                        "Give one for each image."
                    )
                column += values
            places += [f"{part}, row {row}" for row in range(count)]
        left_out = set(filter(ignored, set(cells[split])))
        kept = [row for row, each in enumerate(cells[split]) if each not in left_out]
        cells = {name: [column[row] for row in kept] for name, column in cells.items()}
        entries = self.entries(reader, roles, cells, [places[row] for row in kept], FIX)
        return [entry._replace(source=kept[entry.source]) for entry in entries]


class IgnoredSplits:
    """Tells whether `dataset.ignore` leaves a split out, and remembers whether it ever did."""

    def __init__(self, patterns: Sequence[str], synonyms: bool = True) -> None:
        self._usual = SPLIT_NAMES if synonyms else {}
        self._matches, self._idle = matcher(patterns), bool(patterns)

    def __call__(self, name: str) -> bool:
        found = self._matches(name.split("/")) or self._matches([self._usual.get(name.lower(), "")])
        self._idle &= not found
        return found

    def refuse_idle(self, reader: Reader) -> None:
        if self._idle:
            reader.refuse("dataset.ignore leaves nothing out. It takes splits, such as [test].")


def advice(position: int) -> str:
    return "Check dataset.columns.label, or leave out a split with dataset.ignore=[test]."


def text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None or value != value else str(value)


def _texts(column: Any, name: str, roles: Roles) -> Sequence[str]:
    is_label = roles["label"] == (name,)
    values = single_labels(column, f"The labels in {name!r}") if is_label else np.asarray(column)
    if values.shape[1:] not in ((), (1,)) or not values.ndim:
        raise FedNASError(f"{name!r} has shape {values.shape}. Give one value for each image.")
    texts = list(map(text, values.reshape(-1).tolist()))
    if is_label and values.dtype.kind == "f" and (odd := [each for each in texts if "." in each]):
        raise FedNASError(f"The labels in {name!r} include {odd[0]}. Give whole numbers, or names.")
    return texts
