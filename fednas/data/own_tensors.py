"""The caller's own tensors. They go into the cache under a name that their content gives them.

From there, workers can map them like any dataset, and a later process can find them again.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from fednas.atomic import write_bytes
from fednas.data.arrays import as_labels, as_pixels
from fednas.data.files.cache import cache_folder, cached_pixels, checksum
from fednas.data.files.decode import resized
from fednas.data.images import ImageSet, Pixels, array_ids, natural_order
from fednas.data.labels.annotations import Annotations, Entry, relabelled
from fednas.data.labels.class_names import means_no_class, require_matching_classes
from fednas.data.labels.near_copies import SIDE, thumbnail
from fednas.data.labels.spelling import merge_classes
from fednas.data.own import OwnReader
from fednas.errors import FedNASError

FORMAT = 1
MOST_UNNAMED_CLASSES = 100_000
EXAMPLE = 'clients={"a": (images, labels), "b": (images, labels)}'

Labelled = tuple[Any, Any]  # images and their labels
ByClient = Mapping[Any, Labelled] | Sequence[Labelled]


class _Part(NamedTuple):
    split: str
    owner: str
    where: str  # names the part in an error
    pixels: np.ndarray
    labels: np.ndarray


def store(
    clients: ByClient,
    val: ByClient | Labelled | None = None,
    test: ByClient | Labelled | None = None,
    classes: Sequence[str] | None = None,
) -> tuple[str, tuple[int, int]]:
    """Check the tensors and keep them. Gives their `dataset.root`, and their height and width."""
    parts = [*_parts("train", clients), *_parts("val", val), *_parts("test", test)]
    _check_together(parts)
    names, labels = _classes_and_labels(parts, classes)
    index = {
        "format": FORMAT,
        "classes": names,
        "parts": [[part.split, part.owner, len(part.labels)] for part in parts],
        "labels": labels,
    }
    if classes is None and not _are_plain_classes(names, parts):
        index["undeclared"] = True  # only where it matters, so that other tensors keep their name
    shape = (len(labels), *parts[0].pixels.shape[1:])
    digest = hashlib.sha256(json.dumps(index).encode())
    for image in chain.from_iterable(part.pixels for part in parts):
        digest.update(image.tobytes())
    pixels = cached_pixels(
        "tensors", digest.hexdigest(), shape, lambda: chain.from_iterable(p.pixels for p in parts)
    )
    path = pixels.path.with_suffix(".json")
    with FileLock(pixels.path.with_suffix(".lock")):
        write_bytes(path, json.dumps(index | {"sha256": pixels.sha256}).encode())
    return path.name, (shape[2], shape[3])


def _are_plain_classes(names: list[str], parts: list[_Part]) -> bool:
    """Whether reading the labels as text would merge, leave out or refuse none of them."""
    by_client: dict[str, set[str]] = defaultdict(set)
    for part in parts:
        if part.owner:
            by_client[part.owner].update(map(str, part.labels.tolist()))
    with suppress(FedNASError):  # which reading will raise, unless it is for a stored run
        require_matching_classes(by_client)
        return len(merge_classes([names])[0]) == len(names) and not any(map(means_no_class, names))
    return False


class OwnTensors(OwnReader):
    declares_sites = True

    def read(self) -> ImageSet:
        if self.root is None:
            raise FedNASError(f"dataset=tensors is for Python: fednas.run({EXAMPLE}).")
        index, stored = _read_stored(cache_folder() / Path(self.root).expanduser())
        classes, declared = tuple(index["classes"]), "undeclared" not in index
        entries: list[Entry] = []
        names = []
        for split, owner, count in index["parts"]:
            for position in range(count):
                row = len(entries)
                entries.append(Entry(row, classes[index["labels"][row]], owner, split=split))
                names.append(f"{split}, row {position}")
        if declared and not self.rename:  # also the classes that no image has, in the order given
            annotations = Annotations.of(self, entries, declared)
            annotations = replace(annotations, classes=classes, labels=np.array(index["labels"]))
        else:
            entries = relabelled(self, entries, declared)
            annotations = Annotations.of(self, entries, declared)
            annotations.require_matching_names(self)
        rows = annotations.chosen(self, lambda _: "Check the labels that fednas.run got.")

        images, kept = stored.open(), [entry.source for entry in entries]
        key, pixels, thumbnails = [stored.sha256, self.fit, kept], stored, None
        if (shape := (len(kept), images.shape[1], *self.size)) != images.shape:
            fitted = (resized(images[row], self.size, self.fit) for row in kept)
            pixels = cached_pixels("tensors", key, shape, lambda: fitted)
        if self.own_rules:
            shrunk = (thumbnail(images[row]) for row in kept)
            shape = (len(kept), 1, SIDE, SIDE)
            thumbnails = cached_pixels("tensors-thumbnails", key, shape, lambda: shrunk)
        return annotations.image_set(
            pixels,
            rows,
            ids=array_ids(images)[kept],
            names=np.array(names, dtype=object)[kept],
            thumbnails=thumbnails,
        )


def _read_stored(path: Path) -> tuple[dict[str, Any], Pixels]:
    try:
        index = json.loads(path.read_bytes())
        pixels = Pixels(path.with_suffix(".npy"), index["sha256"])
        if (index["format"], pixels.sha256) != (FORMAT, checksum(pixels.path)):
            raise ValueError("another format or checksum")
        return index, pixels
    except (OSError, ValueError, KeyError, TypeError, EOFError) as error:
        raise FedNASError(
            f"The tensors in {path} are gone or damaged. Give them to fednas.run again: "
            "it puts them back, and leaves a finished run as it is."
        ) from error


def _parts(split: str, given: ByClient | Labelled | None) -> list[_Part]:
    if given is None:
        return []
    if split != "train" and not isinstance(given, Mapping):
        return [_part(split, "", given)]
    if not isinstance(given, Mapping | list | tuple) or not given:
        raise FedNASError(f"Give each client's images and labels, as in {EXAMPLE}.")
    pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
    by_id = {str(name): pair for name, pair in pairs}
    if len(by_id) < len(given) or "" in by_id:
        raise FedNASError("A client's id is empty, or the same as another's as text. Rename it.")
    return [_part(split, name, by_id[name]) for name in sorted(by_id, key=natural_order)]


def _part(split: str, owner: str, pair: Any) -> _Part:
    where = f"client {owner!r}" if split == "train" else f"{split}="
    where += f" for client {owner!r}" if owner and split != "train" else ""
    pair = getattr(pair, "tensors", pair)  # a TensorDataset
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise FedNASError(f"Give a pair (images, labels) for {where}, as in {EXAMPLE}.")
    pixels = as_pixels(pair[0], f"The images of {where}")
    labels = as_labels(pair[1], f"The labels of {where}")
    if len(pixels) != len(labels) or not len(labels):
        raise FedNASError(
            f"There are {len(pixels):,} images and {len(labels):,} labels for {where}. "
            "Give some images, and one label for each."
        )
    return _Part(split, owner, where, pixels, labels)


def _check_together(parts: list[_Part]) -> None:
    first, trainers = parts[0], {part.owner for part in parts if part.split == "train"}
    for part in parts:
        if part.pixels.shape[1:] != first.pixels.shape[1:]:
            raise FedNASError(
                f"An image of {part.where} has shape {part.pixels.shape[1:]}, and one of "
                f"{first.where} {first.pixels.shape[1:]}. Bring all images to one shape."
            )
        if part.labels.dtype.kind != first.labels.dtype.kind:
            raise FedNASError(
                f"Of {first.where} and {part.where}, one has names as labels and the other "
                "numbers. Use one kind for all."
            )
        if part.owner and part.owner not in trainers:
            raise FedNASError(f"There is {part.where}, who is not in clients=. Check the id.")


def _classes_and_labels(
    parts: list[_Part], classes: Sequence[str] | None
) -> tuple[list[str], list[int]]:
    """A number stays the index of its class, whether or not every class occurs."""
    found = set(chain.from_iterable(part.labels.tolist() for part in parts))
    numbered = parts[0].labels.dtype.kind == "i"
    if len(found) < 2:
        raise FedNASError(f"Every image has the label {min(found)!r}. Give two classes or more.")
    if classes is not None:
        in_order = isinstance(classes, Iterable) and not isinstance(classes, str | Mapping | set)
        names = [str(name) for name in classes] if in_order else []
        if not names or len(set(names)) < len(names):
            raise FedNASError("classes= must be a list of names, in order, with each name once.")
    elif numbered:
        names = [str(label) for label in range(min(max(found) + 1, MOST_UNNAMED_CLASSES))]
    else:
        names = sorted(found, key=natural_order)
    index: dict[Any, int] = {i if numbered else name: i for i, name in enumerate(names)}
    for part in parts:
        if strays := set(part.labels.tolist()) - index.keys():
            raise FedNASError(
                f"The label {min(strays)!r} of {part.where} is not one of the {len(names):,} "
                "classes. Number the classes from 0, or name them all in classes=."
            )
    return names, [index[label] for part in parts for label in part.labels.tolist()]
