"""Images as NumPy arrays in one .npz file: MedMNIST's layout, or plain arrays."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np

from fednas.data.annotations import SPLIT_NAMES
from fednas.data.columnar import Columns, advice, annotated
from fednas.data.faults import warn
from fednas.data.files.cache import cached_pixels, file_stamps
from fednas.data.files.decode import resized
from fednas.data.files.listing import Texts
from fednas.data.files.scale import Decoding, Deep, Extent, eight_bits, measure
from fednas.data.images import ImageSet
from fednas.data.labels import chosen_rows
from fednas.data.reader import DeepReader
from fednas.errors import FedNASError

LIKELY = {"image": ("images", "image", "x", "X", "data"), "label": ("labels", "label", "y", "Y")}
MOST_CHANNELS = 4


class Npz(DeepReader):
    columns: Columns = Columns()
    ignore: Texts = ()

    def read(self) -> ImageSet:
        path = self.existing_root()
        with _opened(path) as file:
            keys = _by_split(file.files)
            found = {name for each in keys.values() for name in each}
            likely = {role: [n for n in names if n in found] for role, names in LIKELY.items()}
            names = self.columns.among(found, likely, str(path))
            parts = [
                (split or "train", _arrays(file, its, names, split))
                for split, its in keys.items()
                if names["image"] in its
            ]
        annotations, kept = annotated(parts, names, self.ignore)
        arrays = _image_arrays([part for _, part in parts], names)
        rows = chosen_rows(self, annotations, advice)
        wanted = np.isin(np.arange(sum(map(len, arrays))), kept[rows])

        def images() -> Iterator[np.ndarray]:
            return compress(chain.from_iterable(arrays), wanted)

        extents = [Extent.of(Deep(each, True)) for each in images() if each.dtype != np.uint8]
        scale, warning = measure(extents, self.asked_decoding)
        if warning:
            warn(warning)
        decoding = replace(self.asked_decoding, scale=scale)
        pixels = cached_pixels(
            "npz",
            self.key([file_stamps([path]), names["image"], kept[rows].tolist()]),
            (len(rows), arrays[0].shape[1], *self.size),
            lambda: (resized(_shallow(each, decoding), self.size) for each in images()),
        )
        return annotations[rows].image_set(replace(pixels, decoding=decoding))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            yield arrays
    except (FedNASError, MemoryError):
        raise
    except Exception as error:  # a damaged file can make the parser raise anything
        if "allow_pickle" in str(error):
            raise FedNASError(
                f"{path} holds Python objects, and loading those could run any code. Save plain "
                "arrays: names with .astype(str), and images of one size."
            ) from None
        raise FedNASError(
            f"dataset=npz needs a file from numpy.savez, and cannot read {path} ({error})."
        ) from error


def _by_split(keys: Sequence[str]) -> dict[str, dict[str, str]]:
    """Each key by its split and its name, which for train_images and x_train are part of it."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for key in sorted(keys):
        (first, _, rest), (start, _, last) = key.partition("_"), key.rpartition("_")
        if rest and first.lower() in SPLIT_NAMES:
            found[first.lower()][rest] = key
        elif start not in ("", "is") and last.lower() in SPLIT_NAMES:
            found[last.lower()][start] = key
        else:
            found[""][key] = key
    return found


def _arrays(
    file: Mapping[str, np.ndarray], keys: dict[str, str], names: dict[str, Any], split: str
) -> dict[str, Any]:
    """One split's, by role."""
    arrays: dict[str, Any] = {}
    for role, name in names.items():
        several = isinstance(name, tuple)
        if all(each in keys for each in (name if several else [name])):
            arrays[role] = [file[keys[each]] for each in name] if several else file[keys[name]]
    if "label" not in arrays:
        raise FedNASError(
            f"{keys[names['image']]!r} has no labels. Add {names['label']!r} for the split "
            f"{split or 'train'!r}, or remove those images."
        )
    return arrays


def _image_arrays(parts: list[dict[str, Any]], names: dict[str, Any]) -> list[np.ndarray]:
    """Each as images × channels × height × width."""
    arrays, name = [], names["image"]
    for part in parts:
        images, labels = part["image"], part["label"]
        labels = labels[0] if isinstance(labels, list) else labels
        if images.ndim == 3:
            images = images[:, None]
        elif images.ndim == 4 and images.shape[-1] <= MOST_CHANNELS:
            images = np.moveaxis(images, -1, 1)
        fits = images.ndim == 4 and 0 < images.shape[1] <= MOST_CHANNELS < min(images.shape[2:])
        if not fits or images.dtype.kind not in "biuf":
            raise FedNASError(
                f"{name!r} holds {images.dtype} of shape {part['image'].shape}. Give numbers as "
                f"images × height × width, with up to {MOST_CHANNELS} channels as the second or "
                "the last axis. Volumes and flattened images are not read."
            )
        if len(images) != len(labels):
            raise FedNASError(
                f"There are {len(images):,} images and {len(labels):,} labels. Give one for each."
            )
        arrays.append(images)
    if len({(each.shape[1], each.dtype == np.uint8) for each in arrays}) > 1:
        raise FedNASError(f"The splits of {name!r} differ in channels or type. Save them alike.")
    return arrays


def _shallow(image: np.ndarray, decoding: Decoding) -> np.ndarray:
    return image if image.dtype == np.uint8 else eight_bits(Deep(image), decoding)[0]
