"""Reads new labelled images for a finished model, prepared just as its training images were.

A model's `Card` describes it, with its classes and preprocessing. A `Reader` loads one kind of
dataset into an `ImageSet`, and a `Shard` is some of that set's images. `SeenImages` records the
images that the model was trained and validated on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fednas.config import composed
from fednas.config.settings import Settings
from fednas.data.faults import format_names
from fednas.data.files.scale import Decoding, Fit
from fednas.data.folder import Folder
from fednas.data.images import ImageSet, Shard
from fednas.data.labels.spelling import normalise_name
from fednas.data.reader import Reader, ScaledReader
from fednas.data.splits import Client, Federation
from fednas.errors import FedNASError
from fednas.inference.card import Card, Preprocessing
from fednas.inference.seen import SeenImages
from fednas.site.origin import Origin, checksum_key

READERS = {".csv": "table", ".tsv": "table", ".xlsx": "table", ".npz": "npz"}  # by root's suffix
SET_BY_THE_MODEL = ("dataset.image_size", "dataset.augment", "dataset.decoding")


def read_dataset(card: Card, overrides: Sequence[str]) -> ImageSet:
    """Read a dataset for the model of `card`, with labels that index that model's classes.

    Args:
        overrides: The `dataset` settings from the command line, such as "dataset.root=scans".
    """
    values = {}
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        if key.startswith(SET_BY_THE_MODEL):
            raise FedNASError(f"The model decides {key}. Remove it.")
        values[key] = value
    if "dataset" not in values:
        suffix = Path(values.get("dataset.root", "").strip("'\"")).suffix.lower()
        overrides = [f"dataset={READERS.get(suffix, 'folder')}", *overrides]

    config = composed(overrides)
    steps = card.preprocessing
    config["dataset"]["image_size"] = steps.stored or steps.size
    if "frame" in config["dataset"] and "dataset.frame" not in values:
        config["dataset"]["frame"] = steps.frame
    user_sets_scale = "dataset.bits" in values or "dataset.window" in values
    images = _load_as_in_training(Settings.checked(config).dataset, steps, user_sets_scale)
    return _relabel(images, card.classes)


def select_test_images(images: ImageSet, seen: SeenImages | None) -> tuple[Shard, dict[str, int]]:
    """Select the images of a dataset that can test a model.

    Args:
        seen: The model's training and validation images, if they are known.

    Returns:
        Those images, and the number of others that were left out, by reason.
    """
    everything = images.test + images.val + images.train
    masks = seen.find_among(images, everything.rows) if seen else {}
    if len(images.test):  # some model has been trained on the rest, and it may be this one
        masks["outside_test_split"] = np.arange(len(everything)) >= len(images.test)
    kept = np.ones(len(everything), bool)
    left_out = {}
    for reason, mask in masks.items():
        left_out[reason] = int(np.sum(kept & mask))
        kept &= ~mask
    if not kept.any():
        raise FedNASError(
            f"None of the {len(everything):,} images can test this model, as it was trained or "
            "validated on them. Give images that it has not met."
        )
    return everything[kept], left_out


def overlap_cautions(
    card: Card, images: ImageSet, test: Shard, seen: SeenImages | None
) -> Iterator[str]:
    """Yield a caution if the `test` images of `images` may still overlap with a model's training.

    Args:
        card: Describes the model.
        seen: Its training and validation images, if they are known.
    """
    if seen is None:
        doubt = "The model may have met some of these images. " if _overlaps(card, images) else ""
        yield (
            f"{doubt}The model's folder cannot tell which images it was trained on, so none is "
            "left out for that. The folder of its run or its site can."
        )
    elif count := seen.count_shared_patients(images, test.rows):
        yield (
            f"{count:,} of these patients have the id of one that the model was trained or "
            "validated on. If they are the same people, the figures are too good."
        )


def _overlaps(card: Card, images: ImageSet) -> bool:
    """Tell by the checksums in a model's card whether its data shares images with `images`."""
    empty_client = Client(0, "", Shard.empty(), Shard.empty(), Shard.empty())
    test = images.test if len(images.test) else images.train + images.val
    federation = Federation(images, (empty_client,), test)
    new_origin = Origin.of(federation, (), Folder(image_size=8), "")
    return any(
        Origin.model_validate(fields).may_have_met_tests(new_origin, federation, checksum_key())
        for fields in card.origin
    )


def _load_as_in_training(reader: Reader, steps: Preprocessing, user_sets_scale: bool) -> ImageSet:
    """Load a dataset: list and group its files by today's rules, and decode them by a model's.

    Args:
        steps: The model's preprocessing.
        user_sets_scale: Whether the reader's own `bits` or `window` replace the model's scale for
            images of more than 8 bits.
    """
    scale = {} if user_sets_scale else {"bits": steps.bits, "window": steps.window}

    class ReaderForModel(type(reader)):  # type: ignore[misc]
        """The same kind of reader, which decodes and resizes as the model's did."""

        @property
        def fit(self) -> Fit:
            """Whether an image is cropped or stretched to the model's size."""
            return steps.fit

        @property
        def requested_decoding(self) -> Decoding:
            """The rules by which a file becomes pixels, with the model's version and scale."""
            return replace(super().requested_decoding, version=steps.decoding, **scale)

        def refuse(self, message: str, files: Sequence[str] = ()) -> None:
            """Refuse bad data, but not images of 8 bits for the model's own unused scale."""
            if user_sets_scale or not message.startswith("dataset.window and dataset.bits are"):
                super().refuse(message, files)

    reader = ReaderForModel.model_construct(**dict(reader))
    images = reader.load(one_site=True)
    # A reader fits the scale of deep images to their own values, where the model's must hold.
    fitted_scale = images.pixels.decoding.scale if images.pixels.decoding else None
    has_fitted_scale = isinstance(reader, ScaledReader) and fitted_scale and not user_sets_scale
    if has_fitted_scale and steps.scale not in (None, fitted_scale):
        scale["window"] = steps.scale
        return reader.load(one_site=True)
    return images


def _relabel(images: ImageSet, classes: tuple[str, ...]) -> ImageSet:
    """Make a dataset's labels index the model's `classes`, matching names in any spelling."""
    by_name = {name: label for label, name in enumerate(classes)}
    by_spelling = {normalise_name(name): label for label, name in enumerate(classes)}
    new_labels = np.array(
        [by_name.get(name, by_spelling.get(normalise_name(name), -1)) for name in images.classes]
    )
    present = np.unique((images.train + images.val + images.test).labels)
    if unknown := [images.classes[label] for label in present if new_labels[label] < 0]:
        raise FedNASError(
            f"The model has no class {format_names(unknown)}, only {format_names(classes)}. "
            "Match the names with dataset.rename={OLD:NEW}, or leave those images out with "
            "dataset.ignore."
        )
    train, val, test = (
        Shard(shard.rows, new_labels[shard.labels])
        for shard in (images.train, images.val, images.test)
    )
    return replace(images, classes=classes, train=train, val=val, test=test)
