"""The search that a given genotype came from, as far as its run's folder tells."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from fednas.config.settings import Settings
from fednas.data.images import ImageSet, Shard
from fednas.data.partition import Partition
from fednas.data.splits import TEST_SHARE, VAL_SHARE, Federation, make_federation
from fednas.errors import FedNASError
from fednas.options import locate
from fednas.store import stored
from fednas.store.identity import BY_CONTENT, computed_settings
from fednas.store.stored import StoredRun

LONGEST_CHAIN = 8
# These change how images look or how many are used, and not which ones exist.
SAME_IMAGES = ("dataset.image_size", "dataset.augment.", "dataset.limit", *BY_CONTENT)


def search_behind(given: str | None) -> StoredRun | None:
    """Past any runs that only retrained it. None if it was drawn, or its folder is not at hand."""
    for _ in range(LONGEST_CHAIN):
        path = os.path.expanduser(given or "")
        is_its_file = os.path.basename(path) in (stored.RESULTS, stored.GENOTYPE)
        folder = (os.path.dirname(path) or ".") if is_its_file else path
        files = (os.path.join(folder, name) for name in (stored.RESULTS, stored.CONFIG))
        if not given or not all(map(os.path.isfile, files)):
            return None
        run = StoredRun(Path(folder))
        if {"search", "evolution"} & run.results.get("phases", {}).keys():
            return run
        given = str(run.config.get("genotype") or "")
    return None


def leak(search: StoredRun, settings: Settings, federation: Federation) -> str | None:
    """Says so if the search has met some of this run's test images."""
    if search.results["splits_sha256"] == federation.fingerprint():
        return None
    if (theirs := _federation_of(search, settings, federation.images)) is None:
        return None
    # A search with an α and no test of its own ends at its last round, whatever validation says.
    chose = "evolution" in search.results["phases"] or search.config["mode"]["name"] != "global"
    met = [shard for each in theirs.clients for shard in (each.train, each.val)[: 1 + chose]]
    tests = [federation.test, *(each.test for each in federation.clients)]
    by_content = theirs.images.pixels != federation.images.pixels
    seen = set(_identities(theirs.images, met, by_content))
    overlap = sum(each in seen for each in _identities(federation.images, tests, by_content))
    if not overlap:
        return None
    return (
        f"{search.folder} split these images differently, so its search saw some of this run's "
        f"test images: {overlap:,} of {sum(map(len, tests)):,}. Use that run's seed and its "
        "dataset and partition settings, or search again with these."
    )


def _federation_of(search: StoredRun, settings: Settings, ours: ImageSet) -> Federation | None:
    """Its clients, dealt again from our images. None if it had other images."""
    config, results = search.config, search.results
    try:
        images = ours
        if results["data_sha256"] != ours.fingerprint():
            if _source(config) != _source(settings.as_config()):
                return None
            if (limit := config["dataset"]["limit"]) != settings.dataset.limit:
                dataset = settings.dataset.model_copy(update={"limit": limit})
                if dataset.forecast():  # not worth a long download
                    return None
                images = dataset.load()
        target = config["partition"]["_target_"]
        if not (target.startswith("fednas.data.") or target == settings.partition.target):
            return None  # a stranger's folder must not import code
        federation = make_federation(
            images,
            locate(target, Partition).model_validate(config["partition"]),
            config["seed"],
            config["mode"]["name"] in ("personalized", "transfer"),
            *(config.get("val_share", VAL_SHARE), config.get("test_share", TEST_SHARE)),
            config.get("official_test", False),
        )
        ids, classes, counts = search.partition
    except (FedNASError, ValidationError, KeyError, TypeError, ValueError):
        return None
    dealt = [each.class_counts(len(images.classes)).tolist() for each in federation.clients]
    same = [each.id for each in federation.clients] == ids and list(images.classes) == classes
    return federation if same and dealt == counts.tolist() else None


def _source(config: dict[str, object]) -> dict[str, object]:
    settings = computed_settings(config).items()
    source = {
        k: v for k, v in settings if k.startswith("dataset.") and not k.startswith(SAME_IMAGES)
    }
    root = computed_settings(config).get("dataset.root")
    return source | {"root": root and os.path.realpath(os.path.expanduser(root))}


def _identities(images: ImageSet, shards: list[Shard], by_content: bool) -> Iterator[object]:
    pixels = images.pixels.open()
    for row in np.concatenate([shard.rows for shard in shards]).tolist():
        if not by_content:
            yield row
        elif row < len(pixels):  # a dry run has decoded only a sample
            yield hashlib.sha256(pixels[row].tobytes()).digest()
