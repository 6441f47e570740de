"""A site's work on a pretrained backbone. All that it sends are sums over its images."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from scipy.special import softmax

from fednas.learners.features import Features, features
from fednas.learners.supervised import class_weights
from fednas.models.adapters import merged
from fednas.seeding import seeded_torch, stream
from fednas.site import jobs, ridge, tally
from fednas.site.features import TEST, TRAIN, VAL, KeptFeatures
from fednas.site.messages import (
    OWN,
    Answer,
    Arrays,
    Judge,
    Measure,
    Score,
    Scores,
    Solving,
    Summarise,
    Train,
    Update,
)
from fednas.site.tally import Tally
from fednas.tensors import Tensors

ERROR, BRIER, HIT = range(3)  # what `_judged` gives for an image
WORST = 4.0  # that any of those counts as


def measure(task: Measure, own_file: Path | None) -> tuple[Answer, Arrays]:
    """The ONNX file's bytes and milliseconds. Before any download, random weights stand in."""
    from fednas.models.onnx_file import to_onnx  # takes seconds to import
    from fednas.models.onnx_runtime import latency_ms

    network, spec = task.blueprint.build(own_file=own_file).network, task.blueprint.spec
    with seeded_torch(stream(0)):
        for each in () if task.blueprint.weights else network.state_dict().values():
            if each.ndim == 1:  # or the exporter would store equal biases only once
                each.uniform_(0.5, 1)
    content = to_onnx(network, spec.in_channels, spec.image_size).SerializeToString()
    return Answer(), {"measured": np.array([len(content), latency_ms(content)], np.float64)}


def summarise(task: Summarise, kept: KeptFeatures, _: Arrays) -> tuple[Answer, Arrays]:
    return Answer(), _sums(task.solving, kept).halved()


def judge(task: Judge, kept: KeptFeatures, arrays: Arrays) -> tuple[Answer, Arrays]:
    heads = (
        ridge.variants(arrays["heads"], arrays["shifts"]) if arrays else _alone(task.solving, kept)
    )
    return Answer(), {"judged": _on_validation(heads, task.solving, kept)}


def train(task: Train, job: jobs.Job, kept: KeptFeatures, arrays: Arrays) -> tuple[Update, Arrays]:
    """The body learns through the site's own head."""
    shared = job.visit.shared.updated(ridge.as_tensors(_own(task.solving, kept, arrays)))
    return jobs.train(task, job._replace(visit=replace(job.visit, shared=shared)))


def score(task: Score, job: jobs.Job, kept: KeptFeatures, arrays: Arrays) -> tuple[Scores, Arrays]:
    learner, model, solving = job.learner, job.visit.shared, task.solving
    learner.receive(job.visit)
    is_tuned = task.round > 0 and task.blueprint.training.tuning != "head"
    own, nothing = _own(solving, kept, arrays), np.empty(0, int)

    def found(*splits: int, tuned: bool = is_tuned) -> Features:
        feeds = {x: replace(kept.feed, shard=kept.shard(x)) for x in splits if len(kept.shard(x))}
        parts = [features(learner.network, feeds[x]) if tuned else kept.of(x) for x in feeds]
        rows, labels = zip((np.empty((0, len(own) - 1)), nothing), *parts, strict=True)
        return np.concatenate(rows), np.concatenate(labels)

    tested = {"val": (), "held out": (TEST,), "all": (TRAIN, VAL, TEST)}[task.images]
    val, test = found(*[VAL] * (task.images != "all")), found(*tested)
    scores = Scores(val=_tally(own, val), test=_tally(own, test, in_full=True))
    more: dict[str, object] = {}
    if not tested:
        before, after = (_judged(own, x, solving) for x in (found(VAL, tuned=False), val))
        fall, hits = before[:, BRIER] - after[:, BRIER], after[:, HIT] - before[:, HIT]
        more["gain"] = float(fall.sum()), float(np.linalg.norm(fall)), float(hits.sum())
    elif task.personalize and OWN in arrays:
        more["unadapted_test"] = _tally(ridge.as_head(model), test)
        more["alone_test"] = _tally(_own(solving, kept, {}), found(TEST, tuned=False))
    elif task.personalize:
        more["alone_test"] = scores.test
    if task.stores:
        served = Tensors.of(merged(model.updated(ridge.as_tensors(own))))
        job.folder.put_scored(task.stage, task.round, served, task.selected)
    return scores.model_copy(update=more), tally.histograms(_logits(own, test[0]), test[1])


def _own(solving: Solving | None, kept: KeptFeatures, arrays: Arrays) -> np.ndarray:
    """The head that it was sent, or else the best that it can solve alone."""
    assert solving is not None
    if OWN in arrays:
        return arrays[OWN]
    heads = _alone(solving, kept)
    return heads[_on_validation(heads, solving, kept)[:, BRIER].argmin()]


def _alone(solving: Solving, kept: KeptFeatures) -> np.ndarray:
    sums, labels = _sums(solving, kept), kept.client.train.labels
    counts = np.bincount(labels, minlength=kept.blueprint.spec.classes)
    shift = ridge.shift(sums, counts, solving.balanced)
    return ridge.variants(ridge.solve(sums).logits[None], shift[None])


def _sums(solving: Solving, kept: KeptFeatures) -> ridge.Sums:
    rows, labels = _sample(TRAIN, solving, kept)
    counts = np.bincount(labels, minlength=kept.blueprint.spec.classes)
    weighs = kept.blueprint.training.class_weights
    return ridge.Sums.of(rows, labels, class_weights(counts) if weighs else np.ones(len(counts)))


def _on_validation(heads: np.ndarray, solving: Solving, kept: KeptFeatures) -> np.ndarray:
    val = _sample(VAL, solving, kept)
    return np.array([_judged(head, val, solving).sum(0) for head in heads])


def _sample(split: int, solving: Solving, kept: KeptFeatures) -> Features:
    rows, labels = kept.of(split, solving.images[split])
    if solving.width:
        rows = rows @ _projection(rows.shape[1], solving.width)
    return rows, labels


@lru_cache(maxsize=4)
def _projection(features: int, width: int) -> np.ndarray:
    """Orthonormal, and the same at every site."""
    return np.linalg.qr(stream(0, "projection").standard_normal((features, width)))[0]


def _judged(head: np.ndarray, found: Features, solving: Solving | None) -> np.ndarray:
    """For each image: the regression's squared error, the Brier score, and whether it is right."""
    logits, labels = _logits(head, found[0]), found[1]
    wanted, hits = np.eye(head.shape[1])[labels], tally.named_classes(logits) == labels
    outputs = logits / ridge.LOGIT_SCALE, softmax(logits, 1)
    each = np.column_stack([*(np.square(x - wanted).sum(1) for x in outputs), hits])
    weights = (
        class_weights(np.bincount(labels))[labels, None] if solving and solving.balanced else 1
    )
    return weights * np.nan_to_num(each, nan=WORST).clip(0, WORST)


def _logits(head: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return rows.astype(np.float64) @ head[1:] + head[0]


def _tally(head: np.ndarray, found: Features, in_full: bool = False) -> Tally:
    return Tally.of(_logits(head, found[0]), found[1], in_full)
