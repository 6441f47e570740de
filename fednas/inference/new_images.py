"""Labelled images for a finished model: read by any reader, and prepared as its own were."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fednas.config import composed
from fednas.config.settings import Settings
from fednas.data.faults import some
from fednas.data.files.scale import Decoding, Fit
from fednas.data.folder import Folder
from fednas.data.images import ImageSet, Shard
from fednas.data.labels.spelling import plain
from fednas.data.reader import Reader, ScaledReader
from fednas.data.splits import Client, Federation
from fednas.errors import FedNASError
from fednas.inference.card import Card, Preprocessing
from fednas.inference.seen import SeenImages
from fednas.site.origin import Origin, checksum_key

READERS = {".csv": "table", ".tsv": "table", ".xlsx": "table", ".npz": "npz"}  # by root's suffix
SET_BY_THE_MODEL = ("image_size", "augment", "decoding")


def read_for(card: Card, overrides: Sequence[str]) -> ImageSet:
    """Read the dataset that those `dataset` settings name. Its labels are the model's classes."""
    given = {key.lstrip("+"): value for key, _, value in (x.partition("=") for x in overrides)}
    for key in given:
        if key.startswith(tuple(f"dataset.{name}" for name in SET_BY_THE_MODEL)):
            raise FedNASError(f"The model decides {key}. Remove it.")
    if "dataset" not in given:
        suffix = Path(given.get("dataset.root", "").strip("'\"")).suffix.lower()
        overrides = [f"dataset={READERS.get(suffix, 'folder')}", *overrides]

    config, steps = composed(overrides), card.preprocessing
    dataset = config["dataset"]
    dataset["image_size"] = steps.stored or steps.size
    if "frame" in dataset and "dataset.frame" not in given:
        dataset["frame"] = steps.frame
    reader = Settings.checked(config).dataset
    has_own_scale = bool(given.keys() & {"dataset.bits", "dataset.window"})
    images = _loaded(reader, steps, has_own_scale)
    return _with_classes(images, card.classes)


def fit_for_testing(images: ImageSet, seen: SeenImages | None) -> tuple[Shard, dict[str, int]]:
    """Give the images that can test a model, and how many others were left out, by reason."""
    every = images.test + images.val + images.train
    reasons = seen.among(images, every.rows) if seen else {}
    if len(images.test):  # some model has been trained on the rest, and it may be this one
        reasons["outside_test_split"] = np.arange(len(every)) >= len(images.test)
    kept, left_out = np.ones(len(every), bool), {}
    for reason, applies in reasons.items():
        left_out[reason] = int(np.sum(kept & applies))
        kept &= ~applies
    if not kept.any():
        raise FedNASError(
            f"None of the {len(every):,} images can test this model, as it was trained or "
            "validated on them. Give images that it has not met."
        )
    return every[kept], left_out


def overlap_cautions(
    card: Card, images: ImageSet, tested: Shard, seen: SeenImages | None
) -> Iterator[str]:
    """Say what may still tie the tested images to the model's training."""
    if seen is None:
        doubt = "The model may have met some of these images. " if _overlaps(card, images) else ""
        yield (
            f"{doubt}The model's folder cannot tell which images it was trained on, so none is "
            "left out for that. The folder of its run or its site can."
        )
    elif count := seen.count_namesakes(images, tested.rows):
        yield (
            f"{count:,} of these patients have the id of one that the model was trained or "
            "validated on. If they are the same people, the figures are too good."
        )


def _overlaps(card: Card, images: ImageSet) -> bool:
    """Tell by the card's checksums whether the model's data has images in common with this."""
    nobody = Client(0, "", Shard.empty(), Shard.empty(), Shard.empty())
    tested = images.test if len(images.test) else images.train + images.val
    federation = Federation(images, (nobody,), tested)
    ours = Origin.of(federation, (), Folder(image_size=8), "")
    origins = map(Origin.model_validate, card.origin)
    return any(origin.may_have_met_tests(ours, federation, checksum_key()) for origin in origins)


def _loaded(reader: Reader, steps: Preprocessing, has_own_scale: bool) -> ImageSet:
    """Files are listed and grouped by today's rules, and become pixels by the model's."""
    scale = {} if has_own_scale else {"bits": steps.bits, "window": steps.window}

    class ForModel(type(reader)):  # type: ignore[misc]
        @property
        def fit(self) -> Fit:
            return steps.fit

        @property
        def asked_decoding(self) -> Decoding:
            return replace(super().asked_decoding, version=steps.decoding, **scale)

        def refuse(self, message: str, files: Sequence[str] = ()) -> None:
            # The model's scale has no bearing on images of 8 bits, which is no fault of theirs.
            if has_own_scale or not message.startswith("dataset.window and dataset.bits are"):
                super().refuse(message, files)

    reader = ForModel.model_construct(**dict(reader))
    images = reader.load(one_site=True)
    measured = images.pixels.decoding.scale if images.pixels.decoding else None
    is_deep = isinstance(reader, ScaledReader) and measured and not has_own_scale
    if is_deep and steps.scale not in (None, measured):  # a reader fits the scale to its images
        scale["window"] = steps.scale
        return reader.load(one_site=True)
    return images


def _with_classes(images: ImageSet, classes: tuple[str, ...]) -> ImageSet:
    by_spelling = {plain(name): label for label, name in enumerate(classes)}
    by_name = {name: label for label, name in enumerate(classes)}
    labels = np.array([by_name.get(x, by_spelling.get(plain(x), -1)) for x in images.classes])
    present = np.unique((images.train + images.val + images.test).labels)
    if unknown := [images.classes[label] for label in present if labels[label] < 0]:
        raise FedNASError(
            f"The model has no class {some(unknown)}, only {some(classes)}. Match the names with "
            "dataset.rename={OLD:NEW}, or leave those images out with dataset.ignore."
        )
    shards = images.train, images.val, images.test
    train, val, test = (Shard(shard.rows, labels[shard.labels]) for shard in shards)
    return replace(images, classes=classes, train=train, val=val, test=test)
