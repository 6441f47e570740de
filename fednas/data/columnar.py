"""What the readers share whose files hold a named column, or array, for each fact of an image."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fednas.data.annotations import SPLIT_NAMES, Annotations
from fednas.data.arrays import single_labels
from fednas.data.faults import warn
from fednas.data.files.listing import matcher
from fednas.errors import FedNASError
from fednas.options import Options

OPTIONAL = ("client", "group", "split")
NO_LABEL = "(no label)"

log = logging.getLogger(__name__)


class Columns(Options):
    """The name of each. None ignores an optional one, and leaves the others to the reader."""

    image: str | None = None
    label: str | tuple[str, ...] | None = None  # or a column for each class
    client: str | None = "client"
    group: str | None = "group"
    split: str | None = "split"

    def among(
        self, names: Collection[str], likely: Mapping[str, Sequence[str]], where: str
    ) -> dict[str, Any]:
        """The columns in use, by role. `likely` has the candidates for those that are not set."""
        chosen = {}
        for role, name in self.model_dump().items():
            if name is None and len(likely.get(role, ())) == 1:
                name = likely[role][0]
            wanted = name if isinstance(name, tuple) else (name,)
            if wanted and set(wanted) <= set(names):
                chosen[role] = name
            elif role not in OPTIONAL or name not in (None, role):
                lacks = f"has no {name!r}" if name else f"does not say which is the {role}"
                raise FedNASError(
                    f"{where} {lacks} among {sorted(names)!r:.300}. "
                    f"Set dataset.columns.{role}=NAME."
                )
        used = {each for name in chosen.values() for each in np.atleast_1d(name)}
        lacking = [role for role in OPTIONAL if role not in chosen]
        if (unused := sorted(set(names) - used)) and lacking:
            log.info(
                "Not used: %s. To use one, set %s.",
                ", ".join(map(repr, unused)),
                " or ".join(f"dataset.columns.{role}=NAME" for role in lacking),
            )
        return chosen


def annotated(
    parts: Sequence[tuple[str, Mapping[str, Any]]], names: Mapping[str, Any], ignore: Sequence[str]
) -> tuple[Annotations, np.ndarray]:
    """From each part's split and its columns by role. With the positions of the images kept."""
    columns: dict[str, list[str]] = {role: [] for role in ("label", *OPTIONAL)}
    for split, part in parts:
        labels = _label_texts(part["label"], names["label"])
        for role, column in columns.items():
            if role == "label":
                column += labels
            elif role not in part:
                column += [split if role == "split" else ""] * len(labels)
            elif len(values := _texts(part[role], names[role], role)) == len(labels):
                column += values
            else:
                raise FedNASError(
                    f"There are {len(labels):,} labels, but {names[role]!r} has {len(values):,} "
                    "entries. Give one for each image."
                )
    ignored = matcher(ignore)
    left_out = {
        split
        for split in set(columns["split"])
        if ignored([split]) or ignored([SPLIT_NAMES.get(split.lower(), split)])
    }
    if ignore and not left_out:
        warn(
            f"dataset.ignore leaves nothing out. It takes splits: {sorted(set(columns['split']))}."
        )
    kept = np.flatnonzero([split not in left_out for split in columns["split"]])
    labels, clients, groups, splits = ([each[row] for row in kept] for each in columns.values())
    if NO_LABEL in labels:
        split = splits[labels.index(NO_LABEL)]
        raise FedNASError(
            f"{labels.count(NO_LABEL):,} images have no label, some in the split {split!r}. "
            f"Remove them, or leave out all of a split with dataset.ignore=[{split}]."
        )
    if "group" in names and "" in groups:
        raise FedNASError("Some images have no group. Give one to all, or to none.")
    owners, groups_if_any = (each if any(each) else None for each in (clients, groups))
    return Annotations.of(labels, owners, groups_if_any, splits), kept


def advice(position: int) -> str:
    return "Check dataset.columns.label, or leave out a split with dataset.ignore=[test]."


def _label_texts(column: Any, name: str | tuple[str, ...]) -> list[str]:
    if isinstance(name, tuple):  # then `column` has one for each class
        indices = single_labels(np.stack(column, axis=-1).reshape(-1, len(name)), "The labels")
        return [name[index] for index in indices]
    labels = single_labels(column, f"The labels in {name!r}")
    texts = [text or NO_LABEL for text in _texts(labels, name, "label")]
    if labels.dtype.kind == "f" and (odd := [text for text in texts if "." in text]):
        raise FedNASError(f"The labels in {name!r} include {odd[0]}. Give whole numbers, or names.")
    return texts


def _texts(column: Any, name: str, role: str) -> list[str]:
    values = np.asarray(column, dtype=object)
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.ndim != 1:
        raise FedNASError(f"{name!r} has shape {values.shape}. Give one {role} for each image.")
    if role == "split" and set(values) <= {0, 1}:  # such as is_test
        said = list({split for word, split in SPLIT_NAMES.items() if word in name.lower()})
        if len(said) != 1:
            raise FedNASError(
                f"{name!r} holds only 0 and 1, and its name does not say which split 1 is. Call it "
                "is_test or is_train, or write train, val and test in it."
            )
        other = "test" if said[0] == "train" else "train"
        return [said[0] if value else other for value in values]
    return list(map(_text, values))


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None or value != value else str(value)
