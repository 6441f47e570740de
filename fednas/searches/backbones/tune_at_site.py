"""The tasks that a site (one hospital, or a simulated client) carries out in the tuning stage.

A pretrained body gives features, and a linear head on them is solved in closed form. A head is an
array of (1 + features) × classes, whose first row is the bias. The "common" head comes from all
sites' sums, and a site may fit its own from that. Every task goes through the head that serves its
site. `worker` holds the site's images and folder, and `arrays` is the task's payload.
"""

from dataclasses import replace
from typing import Literal

import numpy as np
import torch

from fednas.data.images import Shard
from fednas.evaluation import unfamiliar
from fednas.heads import personal, ridge
from fednas.heads.at_site import HEAD, POOLED_LOSSES, HeadSpec, SiteHeads
from fednas.heads.features import BackboneFeatures, NotFinite
from fednas.models.adapters import merge_adapters
from fednas.on_device import one_numpy_thread
from fednas.site.addend import Addend
from fednas.site.messages import Answer, Arrays, Result, Work
from fednas.site.metrics import Predictions
from fednas.site.scoring import FEATURES, Score
from fednas.site.training import Train
from fednas.site.worker import Job, Worker
from fednas.tensors import Tensors

FIRST = "first:"  # marks the head and losses from before any tuning
GAINS = "gains"  # over validation images: Σ fall of the Brier score, Σ its square, and Σ hits won


class _ThroughHead(Work):
    """A task whose payload has the common head and all sites' pooled losses beside the weights."""

    head: HeadSpec
    tuned: bool  # whether that head suits the payload's weights, or else the pretrained ones

    def perform(self, worker: Worker, arrays: Arrays) -> Result:
        """Carry out `work`. If the features are not finite, the answer says only that."""
        try:
            with one_numpy_thread():
                return self.work(worker, arrays)
        except NotFinite:
            return self.answer(finite=False), {}

    def work(self, worker: Worker, arrays: Arrays) -> Result:
        """Do the subclass's own part of the task, and return its answer and values."""
        raise NotImplementedError

    def site_heads(self, worker: Worker, arrays: Arrays) -> SiteHeads:
        """Set up the site's heads, on the tuned features or else on the pretrained ones."""
        if self.tuned:
            return SiteHeads.of(worker, self, self.head, arrays)
        return self.frozen_heads(worker, self.head, arrays)

    def frozen_heads(self, worker: Worker, spec: HeadSpec, arrays: Arrays) -> SiteHeads:
        """Set up the site's heads on the features of the pretrained weights, without any tuning.

        Args:
            spec: How the heads are fitted.
            arrays: Any common head and pooled losses. Without them, the site solves a head alone.
        """
        frozen = self.model_copy(
            update={"blueprint": self.blueprint.with_tuning("head"), "personal": None}
        )
        solved = {name: arrays[name] for name in (HEAD, POOLED_LOSSES) if name in arrays}
        return SiteHeads.of(worker, frozen, spec, solved)


class TrainBackbone(_ThroughHead, Train):
    """The task that trains the body for a round. The head stays as the site has fitted it."""

    kind: Literal["train_backbone"] = "train_backbone"  # type: ignore[assignment]

    def work(self, worker: Worker, arrays: Arrays) -> Result:
        """Train as any client does, on the model that `job` sets up."""
        return Train.perform(self, worker, arrays)

    def job(self, worker: Worker, arrays: Arrays) -> Job:
        """Set up the training, with this site's head written into the model that it received."""
        head = self.site_heads(worker, arrays).chosen()
        job = worker.prepare_job(self, arrays)
        model = job.visit.shared.updated(_as_tensors(head))
        return job._replace(visit=replace(job.visit, shared=model))


class ScoreBackbone(_ThroughHead, Score):
    """The task that scores the body with the site's head, from cached features."""

    kind: Literal["score_backbone"] = "score_backbone"  # type: ignore[assignment]
    stores_common: bool = False  # whether the site keeps the common model too

    def work(self, worker: Worker, arrays: Arrays) -> Result:
        """Score the site's model beside the common head and one from its own images alone."""
        heads = self.site_heads(worker, arrays)
        client = worker.client(self)
        head = heads.chosen()
        _, test = self.scored_shards(client)
        on_val = _predict(heads, head, Shard.empty() if self.images == "all" else None)

        others = {}
        if self.personalize and len(test):
            if HEAD in arrays:
                others["unadapted_test"] = _predict(heads, heads.common_logits(), test)
            if self.blueprint.training.keep_local == ("*",):  # baseline=local
                others["alone_test"] = _predict(heads, head, test)
            elif client.is_real:
                frozen = self.frozen_heads(worker, self.head, {})
                others["alone_test"] = _predict(frozen, frozen.alone, test)
        if self.stores or self.stores_common:
            self._store(worker, heads, head)
        on_test = _predict(heads, head, test)
        if self.images != "val":
            self.keep_outputs(worker, test, on_test, _gather_features(heads, test))
        return self.report(worker, on_val, on_test, others)

    def _store(self, worker: Worker, heads: SiteHeads, head: np.ndarray) -> None:
        """Store the body with the site's `head`, and with the common one, as the task asks."""
        job = worker.prepare_job(heads.features.task, heads.features.arrays)
        body = Tensors.of(merge_adapters(job.visit.shared))
        if self.stores:
            model = body.updated(_as_tensors(head))
            job.folder.store_scored(self.stage, self.round, model, self.selected)
        if self.stores_common:
            model = body.updated(_as_tensors(heads.common_logits()))
            job.folder.common.store_scored(self.stage, self.round, model, self.selected)


class CompareTuning(_ThroughHead):
    """The task that compares the tuned model with the frozen one, on each validation image."""

    kind: Literal["compare_tuning"] = "compare_tuning"
    first_head: HeadSpec  # how the heads were fitted before any tuning

    def work(self, worker: Worker, arrays: Arrays) -> Result:
        """Return this site's three `GAINS`, to be added to the other sites'."""
        first_arrays = {
            name.removeprefix(FIRST): arrays[name] for name in arrays if name.startswith(FIRST)
        }
        frozen = self.frozen_heads(worker, self.first_head, first_arrays)
        tuned = self.site_heads(worker, arrays)
        before = _predict(frozen, frozen.chosen())
        after = _predict(tuned, tuned.chosen())
        weights = personal.measure_weights(after.labels, self.head.balanced)
        falls = weights * (personal.brier_scores(*before) - personal.brier_scores(*after))
        hits = (after.predicted == after.labels).astype(float) - (before.predicted == before.labels)
        images = len(after.labels)
        gains = np.array([falls.sum(), np.square(falls).sum(), weights @ hits])
        return Answer(), Addend.of(Tensors.of_arrays({GAINS: gains}), images, 1, 4 * images)


def _predict(heads: SiteHeads, head: np.ndarray, shard: Shard | None = None) -> Predictions:
    """Apply `head` to the features that `heads` has of a shard, or of all validation images."""
    features = heads.features
    assert isinstance(features, BackboneFeatures)
    rows, labels = features.all_val() if shard is None else features.whole(shard)
    return Predictions(ridge.outputs(head, rows), labels)


def _gather_features(heads: SiteHeads, test: Shard) -> Arrays:
    """Gather the cached features of the validation, `test` and some training images.

    The site later fits its detector of unfamiliar images to them, without running the network.

    Returns:
        The images' rows in the pixel file and their features, under the two names in `FEATURES`.
    """
    features = heads.features
    assert isinstance(features, BackboneFeatures)
    train = features.train_shard()[: min(unfamiliar.MAX_IMAGES, features.sample.train)]
    parts = [(features.val_shard(), features.all_val()), (test, features.whole(test))]
    if len(train):
        parts.append((train, features.train()))
    parts = [(shard, values) for shard, values in parts if len(shard)]
    if not parts:
        return {}
    rows = np.concatenate([shard.rows for shard, _ in parts])
    values = np.concatenate([values.rows[: len(shard)] for shard, values in parts])
    return dict(zip(FEATURES, (rows, values), strict=True))


def _as_tensors(head: np.ndarray) -> Tensors:
    """Turn a head's array into the bias and the weight of the network's last layer."""
    return Tensors.of({"head.bias": torch.tensor(head[0]), "head.weight": torch.tensor(head[1:].T)})
