"""Stores the tensors that a caller passes to `fednas.run`, and reads them back as a dataset.

They go into the cache as a pixel file (one uint8 array) with a JSON index, under a name that their
content gives them. From there, workers can map them like any dataset, and a later process can find
them again. A "part" is one (images, labels) pair: one split of one client.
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
from fednas.data.labels.annotations import Annotations, Entry, relabel
from fednas.data.labels.class_names import means_no_class, require_matching_classes
from fednas.data.labels.near_copies import THUMBNAIL_SIDE, thumbnail
from fednas.data.labels.spelling import merge_classes
from fednas.data.own import OwnReader
from fednas.errors import FedNASError

FORMAT = 1
MAX_UNNAMED_CLASSES = 100_000
EXAMPLE = 'clients={"a": (images, labels), "b": (images, labels)}'

Labelled = tuple[Any, Any]  # images and their labels
ByClient = Mapping[Any, Labelled] | Sequence[Labelled]


class _Part(NamedTuple):
    """The checked images and labels of one split of one client."""

    split: str  # "train", "val" or "test"
    owner: str  # the client's id, or "" for held-out images that belong to no client
    description: str  # names the part in an error
    pixels: np.ndarray  # uint8, images × channels × height × width
    labels: np.ndarray  # class numbers or names


def store(
    clients: ByClient,
    val: ByClient | Labelled | None = None,
    test: ByClient | Labelled | None = None,
    classes: Sequence[str] | None = None,
) -> tuple[str, tuple[int, int]]:
    """Check a caller's tensors, and write them to the cache.

    Args:
        clients: Each client's training (images, labels), in a list or by the client's id. Images
            are images × channels × height × width, as uint8 or as floats from 0 to 1.
        val: Validation data: one such pair for all clients, or pairs by client id.
        test: Test data, in the same forms.
        classes: The classes' names, in the order of their numbers.

    Returns:
        The `dataset.root` that reads them back, and the images' height and width.
    """
    parts = [
        *_parse_split("train", clients),
        *_parse_split("val", val),
        *_parse_split("test", test),
    ]
    _check_parts_agree(parts)
    names, labels = _classes_and_labels(parts, classes)
    index = {
        "format": FORMAT,
        "classes": names,
        "parts": [[part.split, part.owner, len(part.labels)] for part in parts],
        "labels": labels,
    }
    if classes is None and not _names_need_no_cleaning(names, parts):
        index["undeclared"] = True  # only where it matters, so that other tensors keep their name
    shape = (len(labels), *parts[0].pixels.shape[1:])
    digest = hashlib.sha256(json.dumps(index).encode())
    for image in chain.from_iterable(part.pixels for part in parts):
        digest.update(image.tobytes())
    pixels = cached_pixels(
        "tensors",
        digest.hexdigest(),
        shape,
        lambda: chain.from_iterable(part.pixels for part in parts),
    )
    path = pixels.path.with_suffix(".json")
    with FileLock(pixels.path.with_suffix(".lock")):
        write_bytes(path, json.dumps(index | {"sha256": pixels.sha256}).encode())
    return path.name, (shape[2], shape[3])


def _names_need_no_cleaning(names: list[str], parts: list[_Part]) -> bool:
    """Tell whether the rules for class names would merge, leave out or refuse none of these.

    Args:
        names: The classes' names.
        parts: The data, which shows which client has which classes.
    """
    by_client: dict[str, set[str]] = defaultdict(set)
    for part in parts:
        if part.owner:
            by_client[part.owner].update(map(str, part.labels.tolist()))
    with suppress(FedNASError):  # which reading will raise, unless it is for a stored run
        require_matching_classes(by_client)
        return len(merge_classes([names])[0]) == len(names) and not any(map(means_no_class, names))
    return False


class OwnTensors(OwnReader):
    """The reader of `dataset=tensors`, whose `root` is the name that `store` returned."""

    declares_sites = True

    def read(self) -> ImageSet:
        """Read the stored tensors from the cache, rename their classes and resize them."""
        if self.root is None:
            raise FedNASError(f"dataset=tensors is for Python: fednas.run({EXAMPLE}).")
        index, stored = _read_stored(cache_folder() / Path(self.root).expanduser())
        entries, names = _list_entries(index)
        declared = "undeclared" not in index  # so that class names are taken exactly as they are
        if declared and not self.rename:
            # Keep the classes in the order given, also those that no image has.
            annotations = replace(
                Annotations.from_entries(self, entries, declared),
                classes=tuple(index["classes"]),
                labels=np.array(index["labels"]),
            )
        else:
            entries = relabel(self, entries, declared)
            annotations = Annotations.from_entries(self, entries, declared)
            annotations.require_matching_names(self)
        selected = annotations.select_rows(self, lambda _: "Check the labels that fednas.run got.")

        images = stored.open()
        kept = [entry.source for entry in entries]
        key = [stored.sha256, self.fit, kept]
        pixels = stored
        shape = (len(kept), images.shape[1], *self.size)
        if shape != images.shape:
            fitted = (resized(images[row], self.size, self.fit) for row in kept)
            pixels = cached_pixels("tensors", key, shape, lambda: fitted)
        thumbnails = None
        if self.uses_own_data_rules:
            shrunk = (thumbnail(images[row]) for row in kept)
            shape = (len(kept), 1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
            thumbnails = cached_pixels("tensors-thumbnails", key, shape, lambda: shrunk)
        return annotations.build_image_set(
            pixels,
            selected,
            ids=array_ids(images)[kept],
            names=np.array(names, dtype=object)[kept],
            thumbnails=thumbnails,
        )


def _list_entries(index: dict[str, Any]) -> tuple[list[Entry], list[str]]:
    """List each stored image's row, class name, client and split from the JSON index.

    Returns:
        Those entries, and a name for each image, such as "train, row 3".
    """
    entries: list[Entry] = []
    names = []
    for split, owner, count in index["parts"]:
        for position in range(count):
            row = len(entries)
            class_name = index["classes"][index["labels"][row]]
            entries.append(Entry(row, class_name, owner, split=split))
            names.append(f"{split}, row {position}")
    return entries, names


def _read_stored(path: Path) -> tuple[dict[str, Any], Pixels]:
    """Load the JSON index at `path`, and return it with its pixel file after verifying that."""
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


def _parse_split(split: str, data: ByClient | Labelled | None) -> list[_Part]:
    """Check the caller's data for one split, and return its parts, sorted by client id.

    Args:
        split: "train", "val" or "test".
        data: (images, labels) pairs by client. For "val" and "test" it may be one pair, or None.
    """
    if data is None:
        return []
    if split != "train" and not isinstance(data, Mapping):
        return [_parse_part(split, "", data)]
    if not isinstance(data, Mapping | list | tuple) or not data:
        raise FedNASError(f"Give each client's images and labels, as in {EXAMPLE}.")
    pairs = data.items() if isinstance(data, Mapping) else enumerate(data)
    by_id = {str(name): pair for name, pair in pairs}
    if len(by_id) < len(data) or "" in by_id:
        raise FedNASError("A client's id is empty, or the same as another's as text. Rename it.")
    return [_parse_part(split, name, by_id[name]) for name in sorted(by_id, key=natural_order)]


def _parse_part(split: str, owner: str, pair: Any) -> _Part:
    """Check one pair of images and labels, and convert it to arrays.

    Args:
        split: "train", "val" or "test".
        owner: The client's id, or "" if the pair belongs to no client.
        pair: (images, labels), or a `TensorDataset` of those.
    """
    if split == "train":
        description = f"client {owner!r}"
    elif owner:
        description = f"{split}= for client {owner!r}"
    else:
        description = f"{split}="
    pair = getattr(pair, "tensors", pair)  # a TensorDataset
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise FedNASError(f"Give a pair (images, labels) for {description}, as in {EXAMPLE}.")
    pixels = as_pixels(pair[0], f"The images of {description}")
    labels = as_labels(pair[1], f"The labels of {description}")
    if len(pixels) != len(labels) or not len(labels):
        raise FedNASError(
            f"There are {len(pixels):,} images and {len(labels):,} labels for {description}. "
            "Give some images, and one label for each."
        )
    return _Part(split, owner, description, pixels, labels)


def _check_parts_agree(parts: list[_Part]) -> None:
    """Require one image shape and one kind of label, and training images for every client."""
    first = parts[0]
    training_clients = {part.owner for part in parts if part.split == "train"}
    for part in parts:
        if part.pixels.shape[1:] != first.pixels.shape[1:]:
            raise FedNASError(
                f"An image of {part.description} has shape {part.pixels.shape[1:]}, and one of "
                f"{first.description} {first.pixels.shape[1:]}. Bring all images to one shape."
            )
        if part.labels.dtype.kind != first.labels.dtype.kind:
            raise FedNASError(
                f"Of {first.description} and {part.description}, one has names as labels and the "
                "other numbers. Use one kind for all."
            )
        if part.owner and part.owner not in training_clients:
            raise FedNASError(f"There is {part.description}, who is not in clients=. Check the id.")


def _classes_and_labels(
    parts: list[_Part], classes: Sequence[str] | None
) -> tuple[list[str], list[int]]:
    """Return the classes' names, and the class number of every image of all parts in turn.

    A label that is a number stays the index of its class, whether or not every class occurs.

    Args:
        parts: The data, whose labels are all numbers or all names.
        classes: The names that the caller gave, in order, or None to derive them from the labels.
    """
    distinct = set(chain.from_iterable(part.labels.tolist() for part in parts))
    numbered = parts[0].labels.dtype.kind == "i"
    if len(distinct) < 2:
        raise FedNASError(f"Every image has the label {min(distinct)!r}. Give two classes or more.")
    if classes is not None:
        in_order = isinstance(classes, Iterable) and not isinstance(classes, str | Mapping | set)
        names = [str(name) for name in classes] if in_order else []
        if not names or len(set(names)) < len(names):
            raise FedNASError("classes= must be a list of names, in order, with each name once.")
    elif numbered:
        names = [str(label) for label in range(min(max(distinct) + 1, MAX_UNNAMED_CLASSES))]
    else:
        names = sorted(distinct, key=natural_order)
    number_of: dict[Any, int] = {
        number if numbered else name: number for number, name in enumerate(names)
    }
    for part in parts:
        if unknown := set(part.labels.tolist()) - number_of.keys():
            raise FedNASError(
                f"The label {min(unknown)!r} of {part.description} is not one of the "
                f"{len(names):,} classes. Number the classes from 0, or name them all in classes=."
            )
    return names, [number_of[label] for part in parts for label in part.labels.tolist()]
