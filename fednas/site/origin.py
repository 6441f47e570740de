"""Which data, and which split of it, a genotype or a model has met. It names no image.

A checksum of two images would let anyone who holds them confirm that they were used. So such
checksums are keyed before they are stored, with a secret that stays on the machine of the images.
"""

import hashlib
import hmac
import re
import secrets
from collections.abc import Iterable, Mapping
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

PAIRS, PAIR_DIGITS = 64, 10
KEY_FILE = "checksum.key"
NAMED_SITE = re.compile(
    r"^site .*, (?=dataset=)"
)  # as the third release began a real site's `split`
# These change how images look, where they lie or how many are used, and not which ones are tests.
SAME_SPLIT = {"image_size", "augment", "limit", "root", "images", "decoding", "official_test"}


class Origin(Options):
    """Checksums that do not depend on the images' size, their files' names or their place."""

    split: str  # in words
    # Of pairs of images, so that datasets that overlap share some; and one of the whole source.
    data: str
    seen: str  # the images that were trained or validated on
    tests: str
    unseen: tuple[str, ...]  # one for each client that never trained
    own_test: str  # the test set that the data itself declares, which nothing is trained on
    reading: str  # the settings that decide that set
    limit: int | None
    # Which checksums are keyed: for a real site all, as they travel to a coordinator.
    keyed: Literal["none", "pairs", "all"] = "none"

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
            data=" ".join([*pairs, _whole_source(federation)]),
            seen=checksum(*(shard for client in members for shard in client.shards[:2])),
            tests=checksum(federation.test, *(client.test for client in clients)),
            unseen=tuple(checksum(*x.shards) for x in clients if x.index in apart),
            own_test=checksum(images.test),
            reading=_checksum([pairs, reader.model_dump_json(exclude=SAME_SPLIT)]),
            limit=reader.limit,
        )

    def shareable(self, key: bytes, of_real_site: bool = False) -> Self:
        """Give the form that may be stored in a file that others get."""
        if self.keyed != "none":
            return self
        if not (of_real_site or NAMED_SITE.match(self.split)):
            # The whole source's checksum stays plain, so that other machines know public data.
            parts = (keyed(key, x) if len(x) == PAIR_DIGITS else x for x in self.data.split())
            return self.model_copy(update={"data": " ".join(parts), "keyed": "pairs"})
        changes: dict[str, Any] = {
            name: keyed(key, getattr(self, name))
            for name in ("seen", "tests", "own_test", "reading")
        }
        changes["data"] = " ".join(keyed(key, part) for part in self.data.split())
        changes["unseen"] = tuple(keyed(key, checksum) for checksum in self.unseen)
        changes["split"] = NAMED_SITE.sub("", self.split)
        return self.model_copy(update=changes | {"keyed": "all"})

    def may_have_met_tests(self, ours: "Origin", federation: Federation, key: bytes) -> bool:
        """Give False only for other data, or where the checksums prove that it has not.

        Args:
            ours: The origin of `federation`, not keyed.
        """
        known = {*_pairs(federation, lambda ids: combinations(ids, 2)), _whole_source(federation)}
        if not set(self.data.split()) & (known | {keyed(key, checksum) for checksum in known}):
            return False
        if self.keyed == "all":
            ours = ours.shareable(key, of_real_site=True)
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


def shareable(stored: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Key stored origins, which earlier releases did not. Raises ValueError for a damaged one."""
    origins = (Origin.model_validate(fields).shareable(checksum_key()) for fields in stored)
    return [origin.model_dump(mode="json") for origin in origins]


def checksum_key() -> bytes:
    """Give this machine's secret for checksums. It is made at first use, in the cache."""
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


def _whole_source(federation: Federation) -> str:
    assert federation.images.source_sample is not None
    return _checksum(federation.images.source_sample.tolist())


def _pairs(federation: Federation, paired: Any) -> list[str]:
    assert federation.images.source_sample is not None
    return [
        _checksum(pair)[:PAIR_DIGITS] for pair in paired(federation.images.source_sample.tolist())
    ]


def _checksum(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]
