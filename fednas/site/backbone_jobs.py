"""A site's work on a pretrained backbone. Without a head in its payload, it solves its own."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fednas.learners.features import Features
from fednas.models.adapters import merged
from fednas.models.backbone import BODY
from fednas.seeding import seeded_torch, stream
from fednas.site import jobs, ridge, tally
from fednas.site.features import TEST, TRAIN, VAL
from fednas.site.messages import FIRST, OWN, Answer, AnyWork, Arrays, Measure, Score, Scores, Train
from fednas.site.solving import BRIER, HIT, Solver, logits
from fednas.site.tally import Tally
from fednas.tensors import Tensors

TESTED = {"val": (), "held out": (TEST,), "all": (TRAIN, VAL, TEST)}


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


def work(
    task: AnyWork, arrays: Arrays, frozen: Solver, visit: Callable[[], jobs.Job]
) -> tuple[Answer, Arrays]:
    """`visit` builds a learner, which kept features can do without."""
    is_frozen, kind = task.blueprint.training.tuning == "head", task.kind
    job: Any = None if is_frozen and kind in ("summarise", "judge") else visit()
    solver = frozen if is_frozen else _as_trained(frozen, job)
    if kind == "summarise":
        return Answer(), solver.sums().halved()
    if kind == "judge":
        given = "heads" in arrays
        heads = ridge.variants(arrays["heads"], arrays["shifts"]) if given else solver.heads_alone()
        return Answer(), {"judged": solver.totals(heads)}
    head = arrays[OWN] if OWN in arrays else solver.best_alone()
    model = job.visit.shared.updated(ridge.as_tensors(head))
    if isinstance(task, Train):  # the body learns through the site's own head
        return jobs.train(task, job._replace(visit=replace(job.visit, shared=model)))

    assert isinstance(task, Score)
    if task.stores:
        job.folder.put_scored(task.stage, task.round, Tensors.of(merged(model)), task.selected)
    val = _joined(solver, head, *[VAL] * (task.images != "all"))
    test, more = _joined(solver, head, *TESTED[task.images]), dict[str, Any]()
    on_test = logits(head, test[0])
    if task.images == "val":
        first = arrays[FIRST] if FIRST in arrays else frozen.best_alone()
        change = solver.judged(head, val) - frozen.judged(first, _joined(frozen, head, VAL))
        more["gain"] = (
            -change[:, BRIER].sum(),
            np.linalg.norm(change[:, BRIER]),
            change[:, HIT].sum(),
        )
    elif task.personalize and OWN in arrays:
        more["unadapted_test"] = _tally(ridge.as_head(job.visit.shared), test)
        more["alone_test"] = _tally(frozen.best_alone(), frozen.kept.of(TEST))
    elif task.personalize:
        more["alone_test"] = _tally(head, test)
    scores = Scores(val=_tally(head, val), test=Tally.of(on_test, test[1], in_full=True), **more)
    return scores, tally.histograms(on_test, test[1])


def _as_trained(frozen: Solver, job: jobs.Job) -> Solver:
    initial = job.learner.sharing.initial
    body = {name for name in initial if name.startswith(BODY)}
    if (weights := job.visit.shared.only(body)).flat.equal(initial.only(body).flat):
        return frozen

    def network() -> Any:
        job.learner.receive(job.visit)
        return job.learner.network

    return replace(frozen, kept=replace(frozen.kept, network=network, trained=weights.sha256()))


def _joined(solver: Solver, head: np.ndarray, *splits: int) -> Features:
    parts = (solver.kept.of(split) for split in splits if len(solver.kept.client.shards[split]))
    rows, labels = zip((np.empty((0, len(head) - 1)), np.empty(0, int)), *parts, strict=True)
    return np.concatenate(rows), np.concatenate(labels)


def _tally(head: np.ndarray, found: Features) -> Tally:
    return Tally.of(logits(head, found[0]), found[1])
