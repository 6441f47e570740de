"""A network's features of a site's images. They are computed once, and stay at the site."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError

from fednas.atomic import write_bytes
from fednas.data.images import Shard
from fednas.errors import FedNASError
from fednas.heads.ridge import Features
from fednas.heads.sampling import SMALLEST_SAMPLE, Sample
from fednas.learners.features import features, features_while_measuring
from fednas.learners.norms import statistics
from fednas.models.backbone import EXITS, Backbone
from fednas.models.inference import for_inference
from fednas.on_device import without_tf32
from fednas.seeding import stream
from fednas.site.messages import START, Arrays, Work, packed, unpacked
from fednas.site.worker import Worker

BATCH = 16
NORMS = "norms:"  # marks BN's statistics, as they were measured along with the features
CHECKSUM = "checksum"  # in a cache's file: of the weights behind its features


class NotFinite(Exception):
    """Training has left weights whose features are no numbers."""


@dataclass(frozen=True)
class SiteFeatures:
    """The features under the weights of one task: those in its payload, or else the built ones."""

    worker: Worker
    task: Work
    arrays: Arrays
    sample: Sample

    def train(self) -> Features:
        raise NotImplementedError

    def val(self) -> Features:
        raise NotImplementedError

    def norms(self) -> dict[str, np.ndarray]:
        """Give BN's statistics by name, if they were measured."""
        return {}

    def train_shard(self) -> Shard:
        client = self.worker.holdings.clients[self.task.site]
        return self.sample.by_turns(client.train, client.index, self._order())

    def val_shard(self) -> Shard:
        client = self.worker.holdings.clients[self.task.site]
        return self.sample.shuffled(client.val, self._order())

    def _order(self) -> np.random.Generator:
        return stream(self.task.blueprint.seed, "sample", self.task.site)

    def _network(self) -> Any:
        job = self.worker.visit(self.task, self.arrays)
        job.learner.receive(job.visit)
        return job.learner.network

    @cached_property
    def _weights_checksum(self) -> bytes:
        """Empty for a network as it is built."""
        names = sorted(name for name in self.arrays if name.startswith(("flat:", START)))
        if not (self.task.personal or any(self.arrays[name].size for name in names)):
            return b""
        digest = hashlib.sha256(repr((names, self.task.personal)).encode())
        for name in names:
            digest.update(np.ascontiguousarray(self.arrays[name]).data)
        return digest.digest()

    def _path(self, name: str) -> Path:
        return self.worker.holdings.folder(self.task.site).path / "features" / f"{name}.safetensors"

    def _require_finite(self, rows: np.ndarray) -> None:
        if np.isfinite(rows).all():
            return
        weights = self.task.blueprint.weights
        if weights is None or self._weights_checksum:
            raise NotFinite
        name = weights.architecture or self.worker.holdings.weights
        raise FedNASError(
            f"The pretrained weights {name} give features that are not finite. Fetch them again, "
            "or use other weights."
        )


class BackboneFeatures(SiteFeatures):
    """For a network whose BN is frozen. A larger sample only adds to what a smaller one cached."""

    def train(self) -> Features:
        return self._first(self.train_shard(), self.sample.train)

    def val(self) -> Features:
        return self._first(self.val_shard(), self.sample.val)

    def all_val(self) -> Features:
        """Give the features of all validation images, and not only of the sample."""
        return self.whole(self.val_shard())

    def whole(self, shard: Shard) -> Features:
        """Give the features of all those images, in their order."""
        return self._first(shard, len(shard))

    def _first(self, shard: Shard, images: int) -> Features:
        blueprint, images = self.task.blueprint, min(images, len(shard))
        choices = dict((blueprint.network.genotype or {})["choices"])
        exit = choices.pop("exit")  # an earlier exit comes with the same pass, and shares its file
        about = (
            choices,
            blueprint.spec,
            blueprint.weights and blueprint.weights.sha256,
            self.worker.holdings.pixels.sha256,
            bool(self._weights_checksum),  # a later round's features replace an earlier one's
        )
        path = self._path(hashlib.sha256(repr(about).encode() + shard.rows.tobytes()).hexdigest())
        cached = _read_cache(path, self._weights_checksum)
        cached_images = len(cached.get(exit, ()))
        if cached_images < images:
            batches = _batches_between(cached_images, images)
            done = batches[0].start
            by_exit = self._compute([shard[batch] for batch in batches])
            for name, rows in zip(EXITS[EXITS.index(exit) :: -1], by_exit[::-1], strict=False):
                cached[name] = np.concatenate([cached[name][:done], rows]) if done else rows
            _write_cache(path, self._weights_checksum, cached)
        return Features(
            cached[exit][:images] if images else np.empty((0, 0)), shard.labels[:images]
        )

    @torch.no_grad()
    @without_tf32()
    def _compute(self, batches: Sequence[Shard]) -> list[np.ndarray]:
        """Compute the features of those images, as one array for each exit."""
        task = self.task
        owner = task.site if task.personal or task.site_start else None
        key = task.blueprint.key, self._weights_checksum, owner
        network = self.worker.remember(key, self._inference_network)
        feed = replace(self.worker.feed(task), batch_size=BATCH)
        outputs = []
        for shard in batches:
            (batch,) = replace(feed, shard=shard).in_order()
            images = batch.images.contiguous(memory_format=torch.channels_last)
            outputs.append(network.exits(images))
        by_exit = [torch.cat(rows).cpu().numpy() for rows in zip(*outputs, strict=True)]
        for rows in by_exit:
            self._require_finite(rows)
        return by_exit

    def _inference_network(self) -> Backbone:
        spec = self.task.blueprint.spec
        shape = 1, spec.in_channels, *spec.image_size
        noise = stream(0, "example").standard_normal(shape, np.float32)
        return for_inference(self._network(), torch.from_numpy(noise).to(self.worker.device))


@dataclass(frozen=True)
class NetworkFeatures(SiteFeatures):
    """For any network that ends in a linear layer. Only the latest network's are cached."""

    measures_norms: bool = False

    def train(self) -> Features:
        return Features(self._arrays["train"], self._arrays["train_labels"])

    def val(self) -> Features:
        return Features(self._arrays["val"], self._arrays["val_labels"])

    def norms(self) -> dict[str, np.ndarray]:
        names = (name for name in self._arrays if name.startswith(NORMS))
        return {name.removeprefix(NORMS): self._arrays[name] for name in names}

    @cached_property
    def _arrays(self) -> Arrays:
        about = self.task.blueprint.key, self.sample, self.measures_norms
        checksum = hashlib.sha256(repr(about).encode() + self._weights_checksum).digest()
        path = self._path("latest")
        if not (arrays := _read_cache(path, checksum)):
            _write_cache(path, checksum, arrays := self._compute())
        return arrays

    def _compute(self) -> dict[str, np.ndarray]:
        network, feed = self._network(), self.worker.feed(self.task)
        on_train = features_while_measuring if self.measures_norms else features
        train = self.train_shard()[: self.sample.train]
        arrays: dict[str, np.ndarray] = {}
        for split, compute, shard in (
            ("train", on_train, train),
            ("val", features, self.val_shard()[: self.sample.val]),
        ):
            rows, labels = np.empty((0, 0), np.float32), shard.labels
            if len(shard):
                rows, labels = compute(network, replace(feed, shard=shard))
            arrays |= {split: rows, f"{split}_labels": labels}
        if self.measures_norms:
            arrays |= {NORMS + name: x.cpu().numpy() for name, x in statistics(network).items()}
        for values in arrays.values():
            self._require_finite(values)
        return arrays


def _batches_between(start: int, stop: int) -> list[slice]:
    """List the batches that hold images `start` to `stop`.

    A feature's rounding depends on its batch, so cached and fresh features use the same batches.
    """
    edges = [0, SMALLEST_SAMPLE, *range(BATCH, stop + BATCH, BATCH)]
    return [slice(first, end) for first, end in pairwise(edges) if first < stop and end > start]


def _read_cache(path: Path, checksum: bytes) -> dict[str, np.ndarray]:
    with suppress(OSError, SafetensorError, KeyError):
        arrays = unpacked(path.read_bytes())
        if arrays.pop(CHECKSUM).tobytes() == checksum:
            return arrays
    return {}


def _write_cache(path: Path, checksum: bytes, arrays: Mapping[str, np.ndarray]) -> None:
    write_bytes(path, packed({**arrays, CHECKSUM: np.frombuffer(checksum, np.uint8)}))
