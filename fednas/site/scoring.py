"""The task that scores a model on a site's held-out images.

A site is one hospital, or one simulated client. A `Worker` holds its images and its folder, a `Job`
joins those with a task's model and learner, and a `Shard` is some of the images. Under secure
aggregation an `Addend` leaves the site under masks, so that only the total over sites is read.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from fednas.data.images import Shard
from fednas.data.splits import Client
from fednas.learners import hooks
from fednas.learners.supervised import Visit
from fednas.models.architecture import Sampled
from fednas.models.size import count_macs
from fednas.options import CountOrZero
from fednas.site.addend import Addend
from fednas.site.messages import LARGEST_COUNT, Answer, Arrays, Criterion, Result, Work
from fednas.site.metrics import (
    Accuracies,
    FinalMetrics,
    GainIntervals,
    Metrics,
    Predictions,
    is_clearly_better,
)
from fednas.tensors import Tensors

if TYPE_CHECKING:
    from fednas.site.worker import Job, Worker

# The fields that results.json has for every client, and that a learner's description may not take.
KNOWN = {"id", "train", "val", "test", "unseen", "budget", "budget_macs", "majority_accuracy"}
ACCURACY = re.compile(
    r"(val|test|unadapted_test|alone_test|gain)(_balanced)?_accuracy(_low|_high)?"
)
# Of a site's stored outputs. Each pair has rows of the pixel file, and then their values.
LOGITS, FEATURES = ("logit_rows", "logits"), ("feature_rows", "features")


class Scores(Answer):
    """A site's answer to `Score`. A figure is None where the site has too few images for it."""

    val: Metrics | None = None
    test: FinalMetrics | None = None
    unadapted_test: Accuracies | None = None  # of the global model
    alone_test: Accuracies | None = None  # of a model from the site's own images only
    gain: GainIntervals | None = None  # of `test` over `alone_test`
    description: dict[str, Any] = {}  # noqa: RUF012  # what the learner says of the site's model


class Score(Work):
    """Asks a site for the figures of the global model, or of its own adaptation of that model."""

    answer = Scores

    kind: Literal["score"] = "score"
    images: Literal["val", "held out", "all"] = "held out"
    personalize: bool = False  # whether the site adapts the model first
    keep_better: Criterion | None = None  # by which the global model may win over the adapted one
    stores: bool = False  # whether the site keeps the model that it scores
    selected: CountOrZero | None = None  # an earlier round whose model is still needed

    def perform(self, worker: "Worker", arrays: Arrays) -> Result:
        """Score the model whose global tensors are in `arrays`, and store it if asked to."""
        job = worker.prepare_job(self, arrays)
        learner = job.learner
        val, test = self.scored_shards(job.client)

        others = {}
        description = {}
        with worker.counting_macs(self) as macs:
            if learner.has_global_model or not self.personalize:
                learner.receive(job.visit)
            if self.personalize:
                if learner.has_global_model:
                    others["unadapted_test"] = _predict(job, test)
                description = self._personalize(job)
            on_val = _predict(job, val)
            on_test = _predict(job, test)
        if self.stores:
            job.folder.store_scored(self.stage, self.round, learner.dump(), self.selected)
        self.keep_outputs(worker, test, on_test, {})
        scores, recalls = self.report(worker, on_val, on_test, others)
        return scores.model_copy(update={"macs": macs(), "description": description}), recalls

    def scored_shards(self, client: Client) -> tuple[Shard, Shard]:
        """Return the client's images that this task validates on, and those that it tests on."""
        if self.images == "all":
            return Shard.empty(), client.train + client.val + client.test
        if self.images == "val":
            return client.val, Shard.empty()
        return client.val, client.test

    def keep_outputs(
        self, worker: "Worker", test: Shard, predictions: Predictions, features: Arrays
    ) -> None:
        """Store the logits behind the test figures, from which the site writes predictions.csv.

        Args:
            test: The test images.
            predictions: The model's outputs on them.
            features: Any images' features that are at hand, under the names in `FEATURES`.
        """
        if worker.holdings.clients[self.site].is_real and (len(test) or features):
            logits = dict(zip(LOGITS, (test.rows, predictions.logits), strict=True))
            folder = worker.holdings.folder(self.site)
            folder.put_outputs(self.stage, self.round, {**logits, **features}, self.selected)

    def report(
        self,
        worker: "Worker",
        val: Predictions,
        test: Predictions,
        others: Mapping[str, Predictions],
    ) -> tuple[Scores, Arrays | Addend]:
        """Turn predictions into what may leave the site.

        Args:
            val: The model's predictions on the validation images.
            test: Its predictions on the test images.
            others: Other models' predictions on the test images, by their field of `Scores`.

        Returns:
            The figures. Under secure aggregation, also the recalls of classes too small for one.
        """
        min_images = worker.holdings.min_images_of(self.site)
        figures: dict[str, Any] = {
            "val": Metrics.of(val, min_images),
            "test": FinalMetrics.of(test, min_images),
            **{name: Accuracies.of(others[name], min_images) for name in others},
        }
        if "alone_test" in others:
            patients = worker.holdings.patients(worker.holdings.clients[self.site].test)
            figures["gain"] = GainIntervals.of(test, others["alone_test"], patients, min_images)
        if not self.masked_as:
            return Scores(**figures), {}
        return Scores(**figures), _small_class_recalls({"val": val, "test": test}, min_images)

    def _personalize(self, job: "Job") -> dict[str, Any]:
        """Put the model that serves the client into the job's learner, and describe that model.

        It is the adapted one, unless `keep_better` finds the global one clearly better.
        """
        learner = job.learner
        val = job.client.val
        facts: dict[str, Any] = {}

        def load(hook: Callable[[Visit], None]) -> None:
            """Load a model by that hook of the learner, and measure its batch norms here."""
            hook(job.visit)
            learner.refresh_norms(job.visit)  # those averaged over sites may suit none of them

        if self.keep_better:
            load(learner.receive)
            unadapted = _predict(job, val)
        load(learner.personalize)
        if self.keep_better:
            balanced = self.keep_better == "balanced_accuracy"
            facts["kept_global"] = is_clearly_better(unadapted, _predict(job, val), balanced)
            if facts["kept_global"]:
                facts["own_norms"] = True
                load(learner.receive)
        if isinstance(getattr(learner.network, "architecture", None), Sampled):  # α sets its cost
            facts["macs"] = count_macs(learner.network, self.blueprint.spec)
        described = learner.describe_client()
        try:
            require_description(described)
            return described | facts
        except (ValueError, TypeError, AttributeError) as error:
            wanted = f"a dict of new fields that JSON can hold ({error})"
            raise hooks.wrong_result_error(learner.describe_client, wanted, described) from error


def find_small_classes(split: str, counts: np.ndarray, min_images: int) -> dict[str, int]:
    """Find the classes that a site has, but with too few images for a figure of its own.

    Args:
        split: "val" or "test".
        counts: The site's images in that split, by class.

    Returns:
        Each such class's number, by its name in the sum of recalls, such as "test:3".
    """
    labels = np.flatnonzero((counts > 0) & (counts < min_images)).tolist()
    return {f"{split}:{label}": label for label in labels}


def require_description(fields: Any) -> None:
    """Raise ValueError or TypeError unless those fields can go into a client's results."""
    json.dumps(fields, allow_nan=False)
    for name in fields:
        if name in KNOWN or ACCURACY.fullmatch(name):
            raise ValueError(f"the results have a field {name!r} already")
    macs = fields.get("macs", 0)
    if not (isinstance(macs, int) and 0 <= macs < LARGEST_COUNT):
        raise ValueError("its macs are no count")


def _small_class_recalls(by_split: Mapping[str, Predictions], min_images: int) -> Addend:
    """Gather the recalls of the classes with fewer than `min_images` images, for a masked sum.

    Such a class may have enough images at all sites together. Each recall is weighed by its images.
    """
    recalls = {}
    images = {}
    for split, predictions in by_split.items():
        counts = np.bincount(predictions.labels)
        by_class = predictions.recalls()
        for name, label in find_small_classes(split, counts, min_images).items():
            recalls[name] = torch.tensor(by_class[label], dtype=torch.float64)
            images[name] = counts[label]
    tensors = Tensors.of(recalls)
    weights = [images[name] for name in tensors]
    return Addend.of(tensors, weights, weights, expected=1.0)


def _predict(job: "Job", shard: Shard) -> Predictions:
    """Run the model that is now in the job's learner on a shard's images."""
    logits = job.learner.logits(replace(job.visit.feed, shard=shard))
    return Predictions(logits.numpy(), shard.labels)
