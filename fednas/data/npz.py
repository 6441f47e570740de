"""Images as NumPy arrays in one .npz file: MedMNIST's layout, or plain arrays."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np

from fednas.data.files.cache import cache_file, cached_pixels, remembered, stamp
from fednas.data.files.decode import resized
from fednas.data.files.frames import Frame, frame_index
from fednas.data.files.generations import current_generation
from fednas.data.files.scale import Decoding, Extent, Raw, eight_bits, measure
from fednas.data.images import ImageSet, array_ids, smallest
from fednas.data.labels.annotations import SPLIT_NAMES, Annotations, relabelled
from fednas.data.labels.array_columns import ArrayColumns, IgnoredSplits, Parts, advice, text
from fednas.data.labels.columns import Roles
from fednas.data.labels.near_copies import SIDE, thumbnail
from fednas.data.listing.walk import Texts
from fednas.data.own import OwnReader
from fednas.data.reader import ScaledReader
from fednas.errors import FedNASError

USUAL = {"image": ("images", "image", "x", "X", "data"), "label": ("labels", "label", "y", "Y")}
MOST_CHANNELS = 4
SMALL, MOST_PACKED = 100_000_000, 50  # bytes, and times: handwriting packs to a sixth


class Npz(OwnReader, ScaledReader):
    columns: ArrayColumns = ArrayColumns()
    ignore: Texts = ()
    frame: Frame | None = None

    def read(self) -> ImageSet:
        path, ignored = self.existing_root(), IgnoredSplits(self.ignore)
        with self._opened(path) as file:
            roles, parts = self._parts(file, ignored)
        arrays = _image_arrays(parts, roles, self.frame)
        entries = self.columns.of_parts(self, roles, parts, ignored)
        ignored.refuse_idle(self)
        declared = len(roles["label"]) > 1
        entries = relabelled(self, entries, declared)
        annotations = Annotations.of(self, entries, declared)
        annotations.require_matching_names(self)
        rows = annotations.chosen(self, advice)
        cache = f"{current_generation('npz', path, stamp(path))}/images"
        key, kept = [roles["image"], self.frame], np.array([entry.source for entry in entries])
        memo = cache_file(cache, key, ".ids")
        ids = np.array(remembered(memo, lambda: array_ids(chain(*arrays)).tolist()), np.uint64)
        wanted = np.isin(np.arange(len(ids)), kept[rows])

        def images() -> Iterator[np.ndarray]:
            return compress(chain(*arrays), wanted)

        extents = [Extent.of(Raw(each, True)) for each in images() if each.dtype != np.uint8]
        scale, objection = measure(extents, self.asked_decoding)
        if objection:
            self.refuse(objection)
        decoding = replace(self.asked_decoding, scale=scale, frame=self.frame)
        pixels_key = [key, repr(decoding), kept[rows].tolist()]
        pixels = cached_pixels(
            cache,
            pixels_key,
            (len(rows), arrays[0].shape[1], *self.size),
            lambda: (resized(_in_bytes(each, decoding), self.size, self.fit) for each in images()),
        )
        thumbnails = None
        if self.own_rules:
            thumbnails = cached_pixels(
                f"{cache}-thumbnails",
                pixels_key,
                (len(rows), 1, SIDE, SIDE),
                lambda: (thumbnail(_in_bytes(image, decoding)) for image in images()),
            )
        names = [
            f"{part}, row {row}"
            for part, array in zip(parts, arrays, strict=True)
            for row in range(len(array))
        ]
        return annotations[rows].image_set(
            replace(pixels, decoding=decoding),
            ids=ids[wanted],
            source_sample=smallest(ids[kept]),
            names=np.array(names, dtype=object)[wanted],
            thumbnails=thumbnails,
        )

    @contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                size = sum(member.file_size for member in ZipFile(file).infolist())
                if size > max(SMALL, MOST_PACKED * path.stat().st_size):
                    self.refuse(
                        f"{path} unpacks to {size:,} bytes, over {MOST_PACKED} times its size, so "
                        "it is nearly blank. If that is meant, save it with numpy.savez, unpacked."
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

    def _parts(self, file: Any, ignored: IgnoredSplits) -> tuple[Roles, Parts]:
        keys = _by_split(file.files)
        anywhere = {name: key for its in keys.values() for name, key in its.items()}

        def first(name: str) -> str:
            with suppress(ValueError, IndexError, KeyError):  # objects, or no array
                small = file.zip.getinfo(f"{anywhere[name]}.npy").file_size < SMALL
                return text(file[anywhere[name]].flat[0]) if small else ""
            return ""

        usual = {role: [n for n in names if n in anywhere] for role, names in USUAL.items()}
        chosen = {r: n for r, n in usual.items() if len(n) == 1 and not getattr(self.columns, r)}
        roles = self.columns.among(self, sorted(anywhere), first, chosen)
        (image,), used = roles["image"], {name for names in roles.values() for name in names}
        training = next((s for s in keys if SPLIT_NAMES.get(s) == "train"), None)
        if training and image not in keys.get("", ()) and not self.legacy:  # `site` beside x_train
            keys[training] = keys.pop("", {}) | keys[training]
        parts = {}
        for split, its in keys.items():
            if image in its and not its.keys() >= set(roles["label"]):
                raise FedNASError(f"{its[image]!r} has no labels. Add them, or remove the images.")
            if image in its:
                part = split or ("training" if "train" in keys else "train")
                parts[part] = {name: file[its[name]] for name in used & its.keys()}
            elif (split or used & its.keys()) and not ignored(split):
                self.refuse(
                    f"{min(its.values())!r} seems to belong to a split that has no {image!r}. Give "
                    "each split all its arrays, or all images an array split or is_test, or leave "
                    f"it out with dataset.ignore=[{split}]."
                )
        return roles, parts


def _by_split(keys: list[str]) -> dict[str, dict[str, str]]:
    """Each key by its split and its name, which for train_images and x_train are part of it."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for key in sorted(keys):
        (first, _, rest), (start, _, last) = key.partition("_"), key.rpartition("_")
        if rest and first.lower() in SPLIT_NAMES:
            found[first.lower()][rest] = key
        elif start not in ("", "is", "in") and last.lower() in SPLIT_NAMES:
            found[last.lower()][start] = key
        else:
            found[""][key] = key
    return found


def _image_arrays(parts: Parts, roles: Roles, frame: Frame | None) -> list[np.ndarray]:
    """Each as images × channels × height × width."""
    arrays, (name,) = [], roles["image"]
    for part in parts.values():
        images, labels = part[name], np.atleast_1d(part[roles["label"][0]])
        if images.ndim == 3:
            images = images[:, None]
        elif images.ndim == 4 and images.shape[-1] <= MOST_CHANNELS:
            images = np.moveaxis(images, -1, 1)
        elif images.ndim == 4 and images.shape[1] > MOST_CHANNELS and frame is not None:
            try:
                images = images[:, frame_index(frame, images.shape[1]), None]
            except ValueError as error:
                raise FedNASError(f"Cannot read {name!r}: {error}.") from None
        fits = images.ndim == 4 and 0 < images.shape[1] <= MOST_CHANNELS < min(images.shape[2:])
        if not fits or images.dtype.kind not in "biuf":
            raise FedNASError(
                f"{name!r} holds {images.dtype} of shape {part[name].shape}. Give numbers as "
                f"images × height × width, with up to {MOST_CHANNELS} channels as the second or "
                "the last axis. Volumes, as images × frames × height × width, need "
                "dataset.frame=middle, first or a number. Flattened images are not read."
            )
        if len(images) != len(labels):
            raise FedNASError(
                f"There are {len(images):,} images and {len(labels):,} labels. Give one for each."
            )
        arrays.append(images)
    if len({(each.shape[1], each.dtype == np.uint8) for each in arrays}) > 1:
        raise FedNASError(f"The splits of {name!r} differ in channels or type. Save them alike.")
    return arrays


def _in_bytes(image: np.ndarray, decoding: Decoding) -> np.ndarray:
    return image if image.dtype == np.uint8 else eight_bits(Raw(image), decoding)[0]
