"""Reads images from the NumPy arrays of one .npz file, in MedMNIST's layout or as plain arrays.

An array's key may include a split, as train_images and x_test do. The rest of the key is its column
name. `Parts` holds the arrays by split and column name. `Roles` tells which columns hold the
"image", the "label" and any "client", "group" and "split". A `Decoding` says how values of more
than 8 bits become 0 to 255.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np

from fednas.data.files.cache import cache_file, cached_json, cached_pixels, file_stamp
from fednas.data.files.decode import resized
from fednas.data.files.frames import Frame, frame_index
from fednas.data.files.generations import claim_generation
from fednas.data.files.scale import Decoding, Extent, Raw, choose_scale, to_eight_bits
from fednas.data.images import ImageSet, array_ids, sample_ids
from fednas.data.labels.annotations import SPLIT_NAMES, Annotations, relabel
from fednas.data.labels.array_columns import (
    ArrayColumns,
    IgnoredSplits,
    Parts,
    cell_text,
    label_advice,
)
from fednas.data.labels.columns import Roles
from fednas.data.labels.near_copies import THUMBNAIL_SIDE, thumbnail
from fednas.data.listing.walk import StringList
from fednas.data.own import OwnReader
from fednas.data.reader import ScaledReader
from fednas.errors import FedNASError

USUAL_NAMES = {
    "image": ("images", "image", "x", "X", "data"),
    "label": ("labels", "label", "y", "Y"),
}
MAX_CHANNELS = 4
# A file may unpack to the larger of so many bytes and so many times its size.
SMALL_BYTES = 100_000_000
MAX_COMPRESSION = 50  # handwriting packs to a sixth


class Npz(OwnReader, ScaledReader):
    """The reader of `dataset=npz`."""

    columns: ArrayColumns = ArrayColumns()
    ignore: StringList = ()  # splits to leave out
    frame: Frame | None = None  # which frame of a volume to read

    def read(self) -> ImageSet:
        """Read the file's arrays, and store its labelled images in the cache as resized uint8."""
        path = self.existing_root()
        ignored = IgnoredSplits(self.ignore)
        with self._open(path) as file:
            roles, parts = self._read_parts(file, ignored)
        arrays = _image_arrays(parts, roles, self.frame)
        entries = self.columns.parse_parts(self, roles, parts, ignored)
        ignored.require_a_match(self)
        declared = len(roles["label"]) > 1  # a column for each class
        entries = relabel(self, entries, declared)
        annotations = Annotations.from_entries(self, entries, declared)
        annotations.require_matching_names(self)
        selected = annotations.select_rows(self, label_advice)

        # Positions among all of the file's images: of the labelled ones, and those within `limit`.
        labelled = np.array([entry.source for entry in entries])
        used = labelled[selected]
        cache_name = f"{claim_generation('npz', path, file_stamp(path))}/images"
        key = [roles["image"], self.frame]
        ids_file = cache_file(cache_name, key, ".ids")
        ids = np.array(cached_json(ids_file, lambda: array_ids(chain(*arrays)).tolist()), np.uint64)
        is_used = np.isin(np.arange(len(ids)), used)

        def used_images() -> Iterator[np.ndarray]:
            """Iterate anew over the images that are used, as the file stores them."""
            return compress(chain(*arrays), is_used)

        decoding = self._choose_decoding(used_images())
        pixels_key = [key, repr(decoding), used.tolist()]
        pixels = cached_pixels(
            cache_name,
            pixels_key,
            (len(used), arrays[0].shape[1], *self.size),
            lambda: (
                resized(_to_uint8(image, decoding), self.size, self.fit) for image in used_images()
            ),
        )
        thumbnails = None
        if self.uses_own_data_rules:
            thumbnails = cached_pixels(
                f"{cache_name}-thumbnails",
                pixels_key,
                (len(used), 1, THUMBNAIL_SIDE, THUMBNAIL_SIDE),
                lambda: (thumbnail(_to_uint8(image, decoding)) for image in used_images()),
            )
        names = [
            f"{part}, row {row}"
            for part, array in zip(parts, arrays, strict=True)
            for row in range(len(array))
        ]
        return annotations[selected].build_image_set(
            replace(pixels, decoding=decoding),
            ids=ids[is_used],
            source_sample=sample_ids(ids[labelled]),
            names=np.array(names, dtype=object)[is_used],
            thumbnails=thumbnails,
        )

    def _choose_decoding(self, images: Iterator[np.ndarray]) -> Decoding:
        """Choose one scale to 8 bits for all these images, and refuse one that loses contrast."""
        extents = [
            Extent.of(Raw(image, full_at_255=True)) for image in images if image.dtype != np.uint8
        ]
        scale, objection = choose_scale(extents, self.requested_decoding)
        if objection:
            self.refuse(objection)
        return replace(self.requested_decoding, scale=scale, frame=self.frame)

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        """Open an .npz file for a `with` block, refusing pickled objects and extreme compression.

        Any failure to read it, also inside the block, becomes an error that names the fix.
        """
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                size = sum(member.file_size for member in ZipFile(file).infolist())
                if size > max(SMALL_BYTES, MAX_COMPRESSION * path.stat().st_size):
                    self.refuse(
                        f"{path} unpacks to {size:,} bytes, over {MAX_COMPRESSION} times its size, "
                        "so it is nearly blank. If that is intended, save it uncompressed, with "
                        "numpy.savez."
                    )
                yield arrays
        except FedNASError:
            raise
        except Exception as error:  # a damaged file can make the parser raise anything
            if "allow_pickle" in str(error):
                raise FedNASError(
                    f"{path} holds Python objects, and loading those could run any code. Save "
                    "plain arrays: names with .astype(str), and images of one size."
                ) from None
            raise FedNASError(
                f"dataset=npz needs a file from numpy.savez that fits in memory, and cannot read "
                f"{path} ({error})."
            ) from error

    def _read_parts(self, file: Any, ignored: IgnoredSplits) -> tuple[Roles, Parts]:
        """Decide which arrays hold the images, labels and other roles, and load those by split.

        Args:
            file: The open `NpzFile`.
            ignored: Tells whether `dataset.ignore` leaves a split out.
        """
        keys_by_split = _keys_by_split(file.files)
        key_of_column = {name: key for keys in keys_by_split.values() for name, key in keys.items()}

        def first_value(column: str) -> str:
            """Return the column's first value as text, or "" if its array is large or odd."""
            with suppress(ValueError, IndexError, KeyError):  # objects, or no array
                key = key_of_column[column]
                if file.zip.getinfo(f"{key}.npy").file_size < SMALL_BYTES:
                    return cell_text(file[key].flat[0])
            return ""

        detected = {}
        for role, usual_names in USUAL_NAMES.items():
            present = [name for name in usual_names if name in key_of_column]
            if len(present) == 1 and not getattr(self.columns, role):
                detected[role] = present
        roles = self.columns.resolve_roles(self, sorted(key_of_column), first_value, detected)
        (image,) = roles["image"]
        used_columns = {name for names in roles.values() for name in names}

        # An array without a split, such as `site` beside x_train, describes the training images.
        training = next((name for name in keys_by_split if SPLIT_NAMES.get(name) == "train"), None)
        if training and image not in keys_by_split.get("", ()) and not self.legacy:
            keys_by_split[training] = keys_by_split.pop("", {}) | keys_by_split[training]
        default_part = "training" if "train" in keys_by_split else "train"
        parts = {}
        for split, keys in keys_by_split.items():
            if image in keys:
                if not keys.keys() >= set(roles["label"]):
                    raise FedNASError(
                        f"{keys[image]!r} has no labels. Add them, or remove the images."
                    )
                arrays = {name: file[keys[name]] for name in used_columns & keys.keys()}
                parts[split or default_part] = arrays
            elif (split or used_columns & keys.keys()) and not ignored(split):
                self.refuse(
                    f"{min(keys.values())!r} seems to belong to a split that has no {image!r}. "
                    "Give each split all its arrays, or all images an array split or is_test, or "
                    f"leave it out with dataset.ignore=[{split}]."
                )
        return roles, parts


def _keys_by_split(keys: list[str]) -> dict[str, dict[str, str]]:
    """Sort the arrays' keys by split and column name, so x_train becomes result["train"]["x"].

    Keys that name no split are under "".
    """
    by_split: dict[str, dict[str, str]] = defaultdict(dict)
    for key in sorted(keys):
        first_word, _, after_first = key.partition("_")
        before_last, _, last_word = key.rpartition("_")
        if after_first and first_word.lower() in SPLIT_NAMES:
            by_split[first_word.lower()][after_first] = key
        elif before_last not in ("", "is", "in") and last_word.lower() in SPLIT_NAMES:
            by_split[last_word.lower()][before_last] = key
        else:
            by_split[""][key] = key
    return by_split


def _image_arrays(parts: Parts, roles: Roles, frame: Frame | None) -> list[np.ndarray]:
    """Check each split's image array, and return them all as images × channels × height × width.

    Args:
        parts: The arrays, by split and column name.
        roles: Which columns hold the images and the labels.
        frame: Which frame to take if the images are volumes. None refuses volumes.
    """
    arrays = []
    (name,) = roles["image"]
    for part in parts.values():
        images = part[name]
        labels = np.atleast_1d(part[roles["label"][0]])
        if images.ndim == 3:
            images = images[:, None]
        elif images.ndim == 4 and images.shape[-1] <= MAX_CHANNELS:
            images = np.moveaxis(images, -1, 1)
        elif images.ndim == 4 and images.shape[1] > MAX_CHANNELS and frame is not None:
            try:
                images = images[:, frame_index(frame, images.shape[1]), None]
            except ValueError as error:
                raise FedNASError(f"Cannot read {name!r}: {error}.") from None
        has_image_shape = images.ndim == 4 and 0 < images.shape[1] <= MAX_CHANNELS < min(
            images.shape[2:]
        )
        if not has_image_shape or images.dtype.kind not in "biuf":
            raise FedNASError(
                f"{name!r} holds {images.dtype} of shape {part[name].shape}. Give numbers as "
                f"images × height × width, with up to {MAX_CHANNELS} channels as the second or "
                "the last axis. Volumes, as images × frames × height × width, need "
                "dataset.frame=middle, first or a number. Flattened images are not read."
            )
        if len(images) != len(labels):
            raise FedNASError(
                f"There are {len(images):,} images and {len(labels):,} labels. Give one for each."
            )
        arrays.append(images)
    if len({(array.shape[1], array.dtype == np.uint8) for array in arrays}) > 1:
        raise FedNASError(f"The splits of {name!r} differ in channels or type. Save them alike.")
    return arrays


def _to_uint8(image: np.ndarray, decoding: Decoding) -> np.ndarray:
    """Scale an image to uint8 as `decoding` says. One that is uint8 already stays as it is."""
    return image if image.dtype == np.uint8 else to_eight_bits(Raw(image), decoding)[0]
