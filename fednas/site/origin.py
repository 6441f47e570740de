"""Which data, and which split of it, a genotype or a model has met. It names no image."""

import hashlib
from collections.abc import Iterable
from itertools import combinations, pairwise
from typing import Any, Self

import numpy as np

from fednas.data.images import Shard
from fednas.data.reader import Reader
from fednas.data.splits import Federation
from fednas.options import Options

PAIRS = 64
# These change how images look, where they lie or how many are used, and not which ones are tests.
SAME_SPLIT = {"image_size", "augment", "limit", "root", "images", "decoding", "official_test"}


class Origin(Options):
    """Checksums that do not depend on the images' size, their files' names or their place."""

    split: str  # in words
    # Of pairs of images. Datasets that overlap share some, and no single image can be looked up.
    data: str
    seen: str  # the images that were trained or validated on
    tests: str
    unseen: tuple[str, ...]  # one for each client that never trained
    own_test: str  # the test set that the data itself declares, which nothing is trained on
    reading: str  # the settings that decide that set
    limit: int | None

    @classmethod
    def of(cls, federation: Federation, unseen: Iterable[int], reader: Reader, split: str) -> Self:
        images, clients, apart = federation.images, federation.clients, set(unseen)
        ids, pairs = images.ids, _pairs(federation, pairwise)[:PAIRS]
        assert ids is not None

        def checksum(*shards: Shard) -> str:
            rows = np.concatenate([each.rows for each in shards])
            return _checksum(np.unique(ids[rows]).tolist()) if len(rows) else ""

        members = [client for client in clients if client.index not in apart]
        return cls(
            split=split,
            data=" ".join(pairs),
            seen=checksum(*(shard for client in members for shard in client.shards[:2])),
            tests=checksum(federation.test, *(client.test for client in clients)),
            unseen=tuple(checksum(*x.shards) for x in clients if x.index in apart),
            own_test=checksum(images.test),
            reading=_checksum([pairs, reader.model_dump_json(exclude=SAME_SPLIT)]),
            limit=reader.limit,
        )

    def may_have_met_tests(self, ours: "Origin", federation: Federation) -> bool:
        """False only for other data, or where the checksums prove that it has not."""
        if not set(self.data.split()) & set(_pairs(federation, lambda ids: combinations(ids, 2))):
            return False
        if self.seen == ours.seen:
            return False
        if not set(ours.unseen) <= set(self.unseen):
            return True
        if self.tests == ours.tests:
            return False
        rows = np.concatenate([federation.test.rows, *(x.test.rows for x in federation.clients)])
        if not np.isin(rows, federation.images.test.rows).all():
            return True
        # Ours are of the data's own test set. Another limit takes another part of the same one.
        if self.reading == ours.reading and (self.limit != ours.limit or not self.own_test):
            return False
        return self.own_test != ours.own_test


def _pairs(federation: Federation, paired: Any) -> list[str]:
    assert federation.images.source_sample is not None
    return [_checksum(pair)[:10] for pair in paired(federation.images.source_sample.tolist())]


def _checksum(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]
