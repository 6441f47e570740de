"""Scores over all sites, from each site's sums."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from fednas.federation.roster import Member, Roster
from fednas.site.messages import HISTOGRAMS, Arrays, Score, Scores
from fednas.site.tally import Tally, auroc, histogram_shape

Scored = Sequence[tuple[Member, Scores]]
# What results.json says of a client on the coordinator's own knowledge.
NOT_A_SITES_TO_SAY = {"id", "train", "val", "test", "unseen", "budget", "budget_macs"}


def most(client: Member) -> int:
    """Bytes of histograms."""
    cells = math.prod(histogram_shape(client.counts.shape[1]))
    return cells * np.min_scalar_type(client.counts.sum()).itemsize


def read(task: Score, client: Member, scores: Scores, arrays: Arrays) -> tuple[Scores, np.ndarray]:
    """Raises ValueError unless the sums are over the images that the site said it has."""
    (_, val, test), nothing = client.counts, 0 * client.counts[0]
    val, test = {"val": (val, nothing), "all": (nothing, client.counts.sum(0))}.get(
        task.images, (val, test)
    )
    if not (scores.val.fits(val) and scores.test.fits(test)):
        raise ValueError("its scores do not add up to its images")
    if scores.unadapted_test and not scores.unadapted_test.fits(test):
        raise ValueError("its scores do not add up to its images")
    if any(name in NOT_A_SITES_TO_SAY or name.endswith("_accuracy") for name in scores.description):
        raise ValueError("describe_client gives a field that the results have already")
    shape = histogram_shape(len(test))
    counts = arrays[HISTOGRAMS] if test.any() else np.zeros(shape, np.uint8)
    if counts.shape != shape or counts.dtype.kind != "u" or (counts[:, 1].sum(1) != test).any():
        raise ValueError("its histograms do not add up to its images")
    return scores, counts


def pooled(
    answers: Iterable[tuple[Member, tuple[Scores, np.ndarray] | None]],
    roster: Roster,
    unseen: frozenset[int],
    personalized: bool,
    tested: bool,
) -> dict[str, Any] | None:
    """None if too few sites have answered to give a score."""
    scored, histograms = [], np.zeros(histogram_shape(len(roster.classes)))
    for client, answer in answers:
        if answer is not None:
            scored.append((client, answer[0]))
            histograms += 0 if client.index in unseen else answer[1]
    scored.sort(key=lambda pair: pair[0].index)
    seen, apart = (
        [x for x in scored if (x[0].index in unseen) == is_it] for is_it in (False, True)
    )
    val, test = _total(seen, "val"), _total(seen, "test")
    if not val.confusion or (tested and not test.confusion):
        return None
    if not tested:
        return val.accuracies("val")

    if personalized:
        own = {client.index: _client_scores(client, scores) for client, scores in scored}
        found = _over_clients(seen, own) | {
            "clients": [own.get(x.index, {}) for x in roster.clients]
        }
        found |= {f"unseen_{k}": v for k, v in _over_clients(apart, own).items()} if apart else {}
    else:
        trained_on = sum(client.counts[0] for client, _ in seen)
        found = val.accuracies("val") | test.accuracies("test") | _majority(trained_on, test)
        found |= _total(apart, "test").accuracies("unseen_test") if apart else {}
    recalls = test.recalls()
    found |= {"class_recall": list(map(recalls.get, range(len(roster.classes))))}
    sites = [_site(*pair, unseen) for pair in scored if pair[0].train and pair[1].test.confusion]
    return found | {"auroc": auroc(histograms), **test.errors(), "sites": sites}


def _total(scored: Scored, split: str) -> Tally:
    return Tally.total([getattr(scores, split) for _, scores in scored])


def _over_clients(scored: Scored, own: dict[int, dict[str, Any]]) -> dict[str, Any]:
    clients = [own[client.index] for client, _ in scored]
    names = [x for x in clients[0] if x.endswith("_accuracy") and all(x in c for c in clients)]
    scores: dict[str, Any] = {name: fmean(client[name] for client in clients) for name in names}
    tests = [client["test_accuracy"] for client in clients]
    scores |= {
        "test_weighted_accuracy": fmean(tests, [client.sizes[2] for client, _ in scored]),
        "test_deviation": pstdev(tests),
        "test_worst_tenth": fmean(sorted(tests)[: math.ceil(len(tests) / 10)]),
    }
    if "unadapted_test_accuracy" in scores:
        scores["adaptation_gain"] = scores["test_accuracy"] - scores["unadapted_test_accuracy"]
    return scores


def _client_scores(client: Member, scores: Scores) -> dict[str, Any]:
    found = scores.val.accuracies("val") | scores.test.accuracies("test")
    if scores.unadapted_test:
        found["unadapted_test_accuracy"] = scores.unadapted_test.accuracy()
    return found | _majority(client.counts[0], scores.test) | scores.description


def _majority(trained_on: Any, test: Tally) -> dict[str, Any]:
    """The score of always naming the commonest training class."""
    return {"majority_accuracy": test.counts()[int(trained_on.argmax())] / test.counts().total()}


def _site(client: Member, scores: Scores, unseen: frozenset[int]) -> dict[str, Any]:
    """How the model that serves a client does on that client's images."""
    found: dict[str, Any] = {"id": client.id, "unseen": client.index in unseen}
    found |= scores.val.accuracies("val") if scores.val.confusion else {}
    return (
        found
        | scores.test.accuracies("test")
        | {"auroc": scores.test.auroc, **scores.test.errors()}
    )
