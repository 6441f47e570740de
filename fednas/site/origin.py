"""Origins: checksums that say which data, and which split of it, a genotype or a model has used.

They let a later run notice that what it starts from was trained on its own test images. An origin
names no image. A `Federation` is a dataset dealt to clients, and each image has a hash as its id.

A checksum of two images would let anyone who holds them confirm that they were used. So such
checksums are keyed (by HMAC) before they are stored, with a secret that stays on this machine.
"""

import hashlib
import hmac
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from itertools import combinations, pairwise
from typing import Any, Literal, Self

import numpy as np
from filelock import FileLock

from fednas.atomic import write_bytes
from fednas.data.files.cache import cache_folder
from fednas.data.images import Shard
from fednas.data.reader import Reader
from fednas.data.splits import Federation
from fednas.options import Options

PAIRS = 64  # of images, whose checksums an origin keeps
PAIR_DIGITS = 10
KEY_FILE = "checksum.key"
# Version 0.3 began a real site's `split` with its name.
NAMED_SITE = re.compile(r"^site .*, (?=dataset=)")
# These change how images look, where they lie or how many are used, and not which ones are tests.
SAME_SPLIT = {"image_size", "augment", "limit", "root", "images", "decoding", "official_test"}


class Origin(Options):
    """Checksums of one run's data. They do not depend on the images' size, names or location.

    Attributes:
        split: How the data was split, in words.
        data: Checksums of pairs of images, so that datasets that overlap share some, and then one
            of the whole dataset. Spaces separate them.
        seen: The checksum of the images that were trained or validated on.
        tests: The checksum of the images that were tested on.
        unseen: A checksum for each client that never trained.
        own_test: The checksum of the test set that the data itself declares.
        reading: The checksum of the settings that decide that set.
        limit: The run's `dataset.limit`.
        keyed: Which checksums are keyed. For a real site all are, as a coordinator gets them.
    """

    split: str
    data: str
    seen: str
    tests: str
    unseen: tuple[str, ...]
    own_test: str
    reading: str
    limit: int | None
    keyed: Literal["none", "pairs", "all"] = "none"

    @classmethod
    def of(cls, federation: Federation, unseen: Iterable[int], reader: Reader, split: str) -> Self:
        """Compute the origin of a run's data, with no checksum keyed yet.

        Args:
            federation: The images, and each client's splits.
            unseen: The numbers of the clients that never train.
            reader: The `dataset` settings.
            split: How the data was split, in words.
        """
        images, clients = federation.images, federation.clients
        ids = images.ids
        assert ids is not None
        unseen_indices = set(unseen)
        pairs = _pair_checksums(federation, pairwise)[:PAIRS]

        def checksum(*shards: Shard) -> str:
            """Hash the ids of all images in those shards, in any order. Without images it is ""."""
            rows = np.concatenate([shard.rows for shard in shards])
            return _checksum(np.unique(ids[rows]).tolist()) if len(rows) else ""

        members = [client for client in clients if client.index not in unseen_indices]
        held_out = [client for client in clients if client.index in unseen_indices]
        seen_shards = [client.train for client in members] + [client.val for client in members]
        return cls(
            split=split,
            data=" ".join([*pairs, _source_checksum(federation)]),
            seen=checksum(*seen_shards),
            tests=checksum(federation.test, *(client.test for client in clients)),
            unseen=tuple(checksum(*client.shards) for client in held_out),
            own_test=checksum(images.test),
            reading=_checksum([pairs, reader.model_dump_json(exclude=SAME_SPLIT)]),
            limit=reader.limit,
        )

    def shareable(self, key: bytes, of_real_site: bool = False) -> Self:
        """Return this origin with its checksums keyed, so that others may get a file with it.

        Args:
            key: This machine's secret for checksums.
            of_real_site: Whether to key all checksums, and not only those of pairs of images.
        """
        if self.keyed != "none":
            return self
        if not (of_real_site or NAMED_SITE.match(self.split)):
            # The whole source's checksum stays plain, so that other machines know public data.
            parts = (
                keyed(key, part) if len(part) == PAIR_DIGITS else part for part in self.data.split()
            )
            return self.model_copy(update={"data": " ".join(parts), "keyed": "pairs"})
        changes: dict[str, Any] = {
            name: keyed(key, getattr(self, name))
            for name in ("seen", "tests", "own_test", "reading")
        }
        changes["data"] = " ".join(keyed(key, part) for part in self.data.split())
        changes["unseen"] = tuple(keyed(key, checksum) for checksum in self.unseen)
        changes["split"] = NAMED_SITE.sub("", self.split)
        return self.model_copy(update=changes | {"keyed": "all"})

    def may_have_met_tests(self, current: "Origin", federation: Federation, key: bytes) -> bool:
        """Tell whether the run with this origin may have trained on the current run's test images.

        It is False only for other data, or where the checksums prove that it has not.

        Args:
            current: The origin of the current run, not keyed.
            federation: The current run's images and splits.
            key: This machine's secret for checksums.
        """
        if not self._shares_images_with(federation, key):
            return False
        if self.keyed == "all":
            current = current.shareable(key, of_real_site=True)
        if self.seen == current.seen:
            return False
        if not set(current.unseen) <= set(self.unseen):  # it may have trained on an unseen client
            return True
        if self.tests == current.tests:
            return False
        test_shards = [federation.test, *(client.test for client in federation.clients)]
        test_rows = np.concatenate([shard.rows for shard in test_shards])
        if not np.isin(test_rows, federation.images.test.rows).all():
            return True
        # All tests are from the data's own test set. Another limit takes another part of it.
        if self.reading == current.reading and (self.limit != current.limit or not self.own_test):
            return False
        return self.own_test != current.own_test

    def _shares_images_with(self, federation: Federation, key: bytes) -> bool:
        """Tell whether this origin's data overlaps the federation's, with or without the key."""
        plain = {
            *_pair_checksums(federation, lambda ids: combinations(ids, 2)),
            _source_checksum(federation),
        }
        known = plain | {keyed(key, checksum) for checksum in plain}
        return not known.isdisjoint(self.data.split())


def shareable(stored: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return origins from a stored file as dicts with keyed checksums, which old files lack.

    Raises ValueError for a damaged origin.
    """
    origins = (Origin.model_validate(fields).shareable(checksum_key()) for fields in stored)
    return [origin.model_dump(mode="json") for origin in origins]


def checksum_key() -> bytes:
    """Return this machine's secret for checksums. It is made at first use, in the cache folder."""
    path = cache_folder() / KEY_FILE
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                write_bytes(path, secrets.token_bytes(32), private=True)
    return path.read_bytes()


def keyed(key: bytes, checksum: str) -> str:
    """Turn a checksum into one of the same length that only the key's holder can check."""
    return hmac.new(key, checksum.encode(), "sha256").hexdigest()[: len(checksum)]


def _source_checksum(federation: Federation) -> str:
    """Return a checksum of the whole dataset, from a fixed sample of its images' ids."""
    assert federation.images.source_sample is not None
    return _checksum(federation.images.source_sample.tolist())


def _pair_checksums(
    federation: Federation, make_pairs: Callable[[list[int]], Iterable[tuple[int, int]]]
) -> list[str]:
    """Return short checksums of the pairs that `make_pairs` forms from a sample of image ids."""
    assert federation.images.source_sample is not None
    ids = federation.images.source_sample.tolist()
    return [_checksum(pair)[:PAIR_DIGITS] for pair in make_pairs(ids)]


def _checksum(content: object) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of an object's repr."""
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]
