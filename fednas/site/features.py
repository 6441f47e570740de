"""A backbone's features of a site's images. They are computed once, and stay at the site."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError

from fednas.atomic import write_bytes
from fednas.data.batches import Feed
from fednas.data.images import Shard
from fednas.data.splits import Client
from fednas.learners.features import Features
from fednas.models.backbone import EXITS
from fednas.on_device import without_tf32
from fednas.seeding import stream
from fednas.site.blueprint import Blueprint
from fednas.site.messages import packed, unpacked

BATCH = 8  # An image always has the same company, so its bits never depend on what was kept.
TRAIN, VAL, TEST = range(3)


@dataclass(frozen=True)
class KeptFeatures:
    blueprint: Blueprint
    client: Client
    feed: Feed
    folder: Path
    pixels_sha256: str
    network: Callable[[], Any]  # built only if some are missing
    trained: str = ""  # the checksum of its weights, once they are not the pretrained ones

    def shard(self, split: int) -> Shard:
        """In one random order, so that every sample holds the smaller ones."""
        own, rng = self.client.shards[split], stream(self.feed.seed, "sample", self.client.index)
        return own[rng.permutation(len(own))]

    def of(self, split: int, images: int | None = None) -> Features:
        shard, choices = self.shard(split), dict((self.blueprint.network.genotype or {})["choices"])
        count, exit = len(shard[:images]), choices.pop("exit")
        about = (
            choices,
            self.blueprint.spec,
            self.blueprint.weights,
            self.pixels_sha256,
            bool(self.trained),
        )
        name = hashlib.sha256(repr(about).encode() + shard.rows.tobytes()).hexdigest()
        path, kept = self.folder / f"{name}.safetensors", {}
        with suppress(OSError, SafetensorError):
            kept = unpacked(path.read_bytes())
        if (mark := f"weights:{self.trained}") not in kept:  # an earlier round's are replaced
            kept = {mark: np.empty(0)}
        if (done := len(kept.get(exit, ()))) < count:
            new = self._computed(shard[done : count + -count % BATCH])
            # The earlier exit comes with the same pass.
            for own, rows in zip(reversed(EXITS[: EXITS.index(exit) + 1]), new[::-1], strict=False):
                kept[own] = np.concatenate([kept[own][:done], rows]) if done else rows
            write_bytes(path, packed(kept))
        return kept[exit][:count], shard.labels[:count]

    @torch.no_grad()
    @without_tf32()
    def _computed(self, shard: Shard) -> list[np.ndarray]:
        network, feed = self.network(), replace(self.feed, shard=shard, batch_size=BATCH)
        exits = zip(*(network.exits(batch.images) for batch in feed.in_order()), strict=True)
        return [torch.cat(each).nan_to_num(0, 0, 0).cpu().numpy() for each in exits]
