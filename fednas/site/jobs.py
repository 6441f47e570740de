"""A site's three kinds of work: it trains, it scores, and it sums a network's features."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fednas.data.images import Shard
from fednas.data.splits import Client
from fednas.learners import hooks
from fednas.learners.features import Features, features, features_while_measuring
from fednas.learners.norms import statistics
from fednas.learners.sharing import KEPT
from fednas.learners.supervised import Learner, Outcome, Visit, class_weights
from fednas.models.architecture import Sampled
from fednas.models.size import count_macs
from fednas.site import messages, tally
from fednas.site.gpu_use import tuning_cudnn
from fednas.site.messages import NORMS, Answer, Arrays, Probe, Score, Scores, Train, Update
from fednas.site.ridge import Sums
from fednas.site.storage import SiteFolder
from fednas.site.tally import Tally
from fednas.tensors import Tensors


class Job(NamedTuple):
    visit: Visit
    learner: Learner
    client: Client
    folder: SiteFolder
    received: Tensors  # as they came, and
    kept: Tensors | None  # as they were kept, before the visit joined them

    def logits(self, shard: Shard) -> np.ndarray:
        return self.learner.logits(replace(self.visit.feed, shard=shard)).numpy()


def train(task: Train, job: Job) -> tuple[Update, Arrays]:
    learner = job.learner
    learner.take_logged()  # whatever an adaptation has left
    with tuning_cudnn(learner.network, task.blueprint.training.batch_size):
        whole, own, loss = _outcome(learner, job.visit)
    sent, personal = learner.sharing.split(whole, own)
    if not (np.isfinite(loss) and sent.is_finite() and (not personal or personal.is_finite())):
        return Update(loss=None), {}
    reference = None
    if personal and task.sample is None:
        if job.kept and job.kept.layout != personal.layout:  # it kept those of another network
            earlier = job.kept.only({name for name in job.kept if name.startswith(KEPT)})
            personal = Tensors.union([personal, earlier])
        job.folder.drop_personal(task.stage, task.round, {task.personal, task.selected})
        reference = job.folder.put(task.stage, task.round, personal)
    update = Update(loss=loss, logged=learner.take_logged(), personal=reference)
    return update, _compressed(learner, sent, job.received)


def _outcome(learner: Learner, visit: Visit) -> Outcome:
    hook, given = learner.train_round, learner.train_round(visit)
    if not (isinstance(given, tuple) and len(given) == 3 and hasattr(given[2], "__float__")):
        raise hooks.mistake(hook, "Outcome(shared, personal, loss), with a number as loss", given)
    shared, personal, loss = given
    personal = None if personal is None else hooks.tensors(hook, personal)
    return Outcome(hooks.tensors(hook, shared, visit.shared.layout), personal, float(loss))


def _compressed(learner: Learner, sent: Tensors, received: Tensors) -> Arrays:
    if (form := learner.compress(sent, received)) is sent:
        return messages.as_arrays(sent, received.layout)
    form = {name: x.detach().cpu() for name, x in hooks.named(learner.compress, form).items()}
    # Tried here, as the server could only leave every client out.
    hooks.tensors(learner.decompress, learner.decompress(form, received), received.layout)
    try:
        return {name: tensor.numpy() for name, tensor in form.items()}
    except TypeError as error:
        wanted = "dense tensors of a type that NumPy has, such as float16"
        raise hooks.mistake(learner.compress, wanted, form) from error


def score(task: Score, job: Job) -> tuple[Scores, Arrays]:
    learner, (train, val, test) = job.learner, job.client.shards
    if task.images == "all":
        val, test = Shard.empty(), train + val + test
    elif task.images == "val":
        test = Shard.empty()

    unadapted, description = None, {}
    if learner.has_global_model or not task.personalize:
        learner.receive(job.visit)
    if task.personalize:
        unadapted = Tally.of(job.logits(test), test.labels) if learner.has_global_model else None
        description = _personalize(task, job)
    on_val, on_test = job.logits(val), job.logits(test)
    if task.stores:
        job.folder.put_scored(task.stage, task.round, learner.dump(), task.selected)
    scores = Scores(
        val=Tally.of(on_val, val.labels),
        test=Tally.of(on_test, test.labels, in_full=True),
        unadapted_test=unadapted,
        description=description,
    )
    return scores, tally.histograms(on_test, test.labels)


def _personalize(task: Score, job: Job) -> dict[str, Any]:
    """Leave the model that serves the client in the learner, and describe it."""
    learner, val, facts = job.learner, job.client.val, dict[str, Any]()

    def load(how: Callable[[Visit], None]) -> None:
        how(job.visit)
        learner.refresh_norms(job.visit)  # those averaged over sites may suit none of them

    if task.keep_better:
        load(learner.receive)
        unadapted = job.logits(val)
    load(learner.personalize)
    if task.keep_better:
        balanced = task.keep_better == "balanced_accuracy"
        kept = tally.clearly_better(unadapted, job.logits(val), val.labels, balanced)
        facts = {"kept_global": True, "own_norms": True} if kept else {"kept_global": False}
        if kept:
            load(learner.receive)
    if isinstance(getattr(learner.network, "architecture", None), Sampled):  # α sets its cost
        facts["macs"] = count_macs(learner.network, task.blueprint.spec)
    described = learner.describe_client()
    try:
        messages.require_description(described)
        return described | facts
    except (ValueError, TypeError, AttributeError) as error:
        wanted = f"a dict of new fields that JSON can hold ({error})"
        raise hooks.mistake(learner.describe_client, wanted, described) from error


def probe(task: Probe, job: Job) -> tuple[Answer, Arrays]:
    learner, network, feed = job.learner, job.learner.network, job.visit.feed
    learner.receive(job.visit)

    def summed(split: str, found: Features) -> dict[str, np.ndarray]:
        counts = np.bincount(found[1], minlength=task.blueprint.spec.classes)
        weights = class_weights(counts) if learner.settings.class_weights else np.ones(len(counts))
        return Sums.of(*found, weights).arrays(split)

    measured = features_while_measuring if task.measures_norms else features
    arrays = summed("train", measured(network, feed))
    if task.val:
        arrays |= summed("val", features(network, replace(feed, shard=job.client.val)))
    elif task.measures_norms:
        norms = statistics(network)
        arrays |= {NORMS + x: norms[x].cpu().double().numpy() for x in norms if x in job.received}
    return Answer(), arrays
