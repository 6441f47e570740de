"""Computes and caches a network's features of a site's images. They never leave the site.

A site is one hospital, or one simulated client. Features are what the network's last layer takes
in: `Features` holds them as images × width, with the labels. A `Shard` is some of the site's
images, and a `Sample` says how many of its training and validation images a head is solved on.
"""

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
    """Raised where training has left weights whose features are not finite."""


@dataclass(frozen=True)
class SiteFeatures:
    """The features under the weights of one task: those in its payload, or else the built ones."""

    worker: Worker  # holds the site's images and folder
    task: Work
    arrays: Arrays  # the task's payload
    sample: Sample

    def train(self) -> Features:
        """Return the features of the sample's training images."""
        raise NotImplementedError

    def val(self) -> Features:
        """Return the features of the sample's validation images."""
        raise NotImplementedError

    def norms(self) -> dict[str, np.ndarray]:
        """Return batch norm's running statistics by name, or {} if they were not measured."""
        return {}

    def train_shard(self) -> Shard:
        """Return the training images in the order that samples take them: classes take turns."""
        client = self.worker.holdings.clients[self.task.site]
        return self.sample.by_turns(client.train, client.index, self._order_rng())

    def val_shard(self) -> Shard:
        """Return the validation images in the fixed random order that samples take them."""
        client = self.worker.holdings.clients[self.task.site]
        return self.sample.shuffled(client.val, self._order_rng())

    def _order_rng(self) -> np.random.Generator:
        """Return a fresh generator that shuffles this site's images alike for every task."""
        return stream(self.task.blueprint.seed, "sample", self.task.site)

    def _load_network(self) -> Any:
        """Return the task's network, with the task's weights loaded into it."""
        job = self.worker.prepare_job(self.task, self.arrays)
        job.learner.receive(job.visit)
        return job.learner.network

    @cached_property
    def _weights_checksum(self) -> bytes:
        """A SHA-256 of the task's weights, or b"" if it has none and uses the network as built."""
        names = sorted(name for name in self.arrays if name.startswith(("flat:", START)))
        if not (self.task.personal or any(self.arrays[name].size for name in names)):
            return b""
        digest = hashlib.sha256(repr((names, self.task.personal)).encode())
        for name in names:
            digest.update(np.ascontiguousarray(self.arrays[name]).data)
        return digest.digest()

    def _cache_path(self, name: str) -> Path:
        """Return the path of the cache file with that name, in the site's folder."""
        return self.worker.holdings.folder(self.task.site).path / "features" / f"{name}.safetensors"

    def _require_finite(self, rows: np.ndarray) -> None:
        """Refuse features that are not finite, naming the pretrained weights if they are why."""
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
    """The features of a pretrained backbone, whose batch norms are frozen.

    So a larger sample only adds to what a smaller one has cached. A backbone has an early and a
    last "exit": the depths at which its features can be taken.
    """

    def train(self) -> Features:
        """Return the features of the sample's training images."""
        return self._first(self.train_shard(), self.sample.train)

    def val(self) -> Features:
        """Return the features of the sample's validation images."""
        return self._first(self.val_shard(), self.sample.val)

    def all_val(self) -> Features:
        """Return the features of all validation images, and not only of the sample."""
        return self.whole(self.val_shard())

    def whole(self, shard: Shard) -> Features:
        """Return the features of all of a shard's images, in their order."""
        return self._first(shard, len(shard))

    def _first(self, shard: Shard, images: int) -> Features:
        """Return the features of a shard's first `images` images. Those not cached are computed."""
        blueprint = self.task.blueprint
        images = min(images, len(shard))
        choices = dict((blueprint.network.genotype or {})["choices"])
        exit = choices.pop("exit")  # an earlier exit comes with the same pass, and shares its file
        key = (
            choices,
            blueprint.spec,
            blueprint.weights.sha256 if blueprint.weights else None,
            self.worker.holdings.pixels.sha256,
            bool(self._weights_checksum),  # a later round's features replace an earlier one's
        )
        path = self._cache_path(
            hashlib.sha256(repr(key).encode() + shard.rows.tobytes()).hexdigest()
        )
        cached = _read_cache(path, self._weights_checksum)
        cached_images = len(cached.get(exit, ()))
        if cached_images < images:
            batches = _batches_between(cached_images, images)
            reused = batches[0].start
            by_exit = self._compute([shard[batch] for batch in batches])
            for name, rows in zip(EXITS[EXITS.index(exit) :: -1], by_exit[::-1], strict=False):
                cached[name] = np.concatenate([cached[name][:reused], rows]) if reused else rows
            _write_cache(path, self._weights_checksum, cached)
        rows = cached[exit][:images] if images else np.empty((0, 0))
        return Features(rows, shard.labels[:images])

    @torch.no_grad()
    @without_tf32()
    def _compute(self, batches: Sequence[Shard]) -> list[np.ndarray]:
        """Run the network on those batches, and return an array of features for each exit."""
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
        """Return a copy of the task's network that is made quicker for inference."""
        spec = self.task.blueprint.spec
        shape = 1, spec.in_channels, *spec.image_size
        noise = stream(0, "example").standard_normal(shape, np.float32)
        return for_inference(self._load_network(), torch.from_numpy(noise).to(self.worker.device))


@dataclass(frozen=True)
class NetworkFeatures(SiteFeatures):
    """The features of any network that ends in a linear layer. Only the latest are cached."""

    measures_norms: bool = False  # whether batch norm's statistics are measured in the same pass

    def train(self) -> Features:
        """Return the features of the sample's training images."""
        return Features(self._arrays["train"], self._arrays["train_labels"])

    def val(self) -> Features:
        """Return the features of the sample's validation images."""
        return Features(self._arrays["val"], self._arrays["val_labels"])

    def norms(self) -> dict[str, np.ndarray]:
        """Return batch norm's running statistics by name, or {} if they were not measured."""
        names = (name for name in self._arrays if name.startswith(NORMS))
        return {name.removeprefix(NORMS): self._arrays[name] for name in names}

    @cached_property
    def _arrays(self) -> Arrays:
        """Both splits' features and labels and any norms, from the cache or else computed."""
        key = self.task.blueprint.key, self.sample, self.measures_norms
        checksum = hashlib.sha256(repr(key).encode() + self._weights_checksum).digest()
        path = self._cache_path("latest")
        arrays = _read_cache(path, checksum)
        if not arrays:
            arrays = self._compute()
            _write_cache(path, checksum, arrays)
        return arrays

    def _compute(self) -> dict[str, np.ndarray]:
        """Run the network on the sample, for both splits' features and labels and any norms."""
        network = self._load_network()
        feed = self.worker.feed(self.task)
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
            for name, tensor in statistics(network).items():
                arrays[NORMS + name] = tensor.cpu().numpy()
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
    """Read a cache file's arrays, or return {} if it is damaged or has another `checksum`."""
    with suppress(OSError, SafetensorError, KeyError):
        arrays = unpacked(path.read_bytes())
        if arrays.pop(CHECKSUM).tobytes() == checksum:
            return arrays
    return {}


def _write_cache(path: Path, checksum: bytes, arrays: Mapping[str, np.ndarray]) -> None:
    """Write arrays to a cache file, with the `checksum` of the weights that they came from."""
    write_bytes(path, packed({**arrays, CHECKSUM: np.frombuffer(checksum, np.uint8)}))
