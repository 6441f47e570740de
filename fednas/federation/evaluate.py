"""Scores of one round's models. Scoring changes nothing that training reads."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from operator import not_
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from fednas.data.images import Shard
from fednas.data.splits import Client
from fednas.federation.metrics import (
    accuracies,
    calibration,
    class_report,
    confusion,
    majority_accuracy,
)
from fednas.federation.phase import Phase, largest_first
from fednas.federation.state import Shelf, Snapshot
from fednas.federation.tasks import Execute, Predictions

TEST_IMAGES_PER_TASK = 1024

Scored = Sequence[tuple[Client, Predictions]]


def evaluate(snapshot: Snapshot, phase: Phase, execute: Execute, shelf: Shelf) -> dict[str, Any]:
    clients = scoring_clients(phase)
    tasks = (phase.score_task(client, snapshot, shelf) for client in clients)
    scored = sorted(zip(clients, execute(tasks), strict=True), key=lambda pair: pair[0].index)
    if not phase.tested:
        return _named("val", accuracies(*_pooled(scored, "val")))
    is_unseen = [each.is_real and each.index in phase.unseen for each, _ in scored]
    unseen = list(compress(scored, is_unseen))
    seen = list(compress(scored, map(not_, is_unseen)))
    scores = _over_clients(seen) if phase.personalized else _over_images(seen)
    scores |= class_report(*_pooled(seen, "test"))
    scores |= _errors(*_pooled(seen, "test"))
    scores["sites"] = [
        _site(client, predictions, apart)
        for (client, predictions), apart in zip(scored, is_unseen, strict=True)
        if client.is_real and len(client.test)
    ]
    if unseen and phase.personalized:
        apart = _over_clients(unseen)
        own = {True: iter(apart.pop("clients")), False: iter(scores["clients"])}
        scores["clients"] = [next(own[each]) for each in is_unseen]
        scores |= {f"unseen_{name}": value for name, value in apart.items()}
    elif unseen:
        scores |= _named("unseen_test", accuracies(*_pooled(unseen, "test")))
    return scores


def scoring_clients(phase: Phase) -> list[Client]:
    """The clients, and the dataset's own test set in pieces that workers can share."""
    clients, test, nothing = phase.federation.clients, phase.federation.test, Shard.empty()
    if not phase.tested:
        return largest_first(replace(client, test=nothing) for client in phase.members)
    starts = range(0, len(test), TEST_IMAGES_PER_TASK)
    pieces = (test[start : start + TEST_IMAGES_PER_TASK] for start in starts)
    testers = [Client(0, "test set", nothing, nothing, piece) for piece in pieces]
    if not phase.personalized:  # the global model has met none of an unseen client's images
        clients = tuple(
            replace(each, val=nothing, test=each.train + each.val + each.test)
            if each.index in phase.unseen
            else each
            for each in clients
        )
    return testers + largest_first(clients)


def _over_images(scored: Scored) -> dict[str, Any]:
    logits, labels = _pooled(scored, "test")
    scores = _named("val", accuracies(*_pooled(scored, "val")))
    scores |= _named("test", accuracies(logits, labels))
    trained_on = np.concatenate([client.train.labels for client, _ in scored])
    return scores | {"majority_accuracy": majority_accuracy(trained_on, labels)}


def _over_clients(scored: Scored) -> dict[str, Any]:
    clients = [_client_scores(client, predictions) for client, predictions in scored]
    names = [name for name in clients[0] if name.endswith("_accuracy")]
    scores: dict[str, Any] = {name: fmean(client[name] for client in clients) for name in names}
    tests = [client["test_accuracy"] for client in clients]
    scores |= {
        "test_weighted_accuracy": fmean(tests, [len(client.test) for client, _ in scored]),
        "test_deviation": pstdev(tests),
        "test_worst_tenth": fmean(sorted(tests)[: math.ceil(len(tests) / 10)]),
    }
    if "unadapted_test_accuracy" in scores:
        scores["adaptation_gain"] = scores["test_accuracy"] - scores["unadapted_test_accuracy"]
    return scores | {"clients": clients}


def _client_scores(client: Client, predictions: Predictions) -> dict[str, Any]:
    scores = _named("val", accuracies(predictions.val, client.val.labels))
    scores |= _named("test", accuracies(predictions.test, client.test.labels))
    if predictions.unadapted_test is not None:
        unadapted, _ = accuracies(predictions.unadapted_test, client.test.labels)
        scores["unadapted_test_accuracy"] = unadapted
    scores["majority_accuracy"] = majority_accuracy(client.train.labels, client.test.labels)
    return scores | predictions.description


def _site(client: Client, predictions: Predictions, unseen: bool) -> dict[str, Any]:
    """How the model that serves a client does on that client's images."""
    scores: dict[str, Any] = {"id": client.id, "unseen": unseen}
    if len(client.val):
        scores |= _named("val", accuracies(predictions.val, client.val.labels))
    tested = predictions.test, client.test.labels
    scores |= _named("test", accuracies(*tested))
    return scores | {"auroc": class_report(*tested)["auroc"]} | _errors(*tested)


def _errors(logits: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    return {"confusion": confusion(logits, labels), "calibration": calibration(logits, labels)}


def _pooled(scored: Scored, split: str) -> tuple[np.ndarray, np.ndarray]:
    pairs = [(getattr(logits, split), getattr(client, split).labels) for client, logits in scored]
    logits, labels = zip(*(pair for pair in pairs if len(pair[1])), strict=True)
    return np.concatenate(logits), np.concatenate(labels)


def _named(split: str, plain_and_balanced: tuple[float, float]) -> dict[str, Any]:
    plain, balanced = plain_and_balanced
    return {f"{split}_accuracy": plain, f"{split}_balanced_accuracy": balanced}
