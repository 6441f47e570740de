"""Scores over all sites, from each site's sums."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from fednas.federation.roster import Member, Roster
from fednas.site import tally
from fednas.site.messages import Arrays, Score, Scores, require_description
from fednas.site.tally import Tally
from fednas.spaces import genotype_text
from fednas.spaces.genotype import Genotype

Scored = Sequence[tuple[Member, Scores]]


def most(client: Member) -> int:
    """Bytes of histograms."""
    classes = client.counts.shape[1]
    return 8 * min(classes * int(client.counts.sum()), math.prod(tally.histogram_shape(classes)))


def read(task: Score, client: Member, scores: Scores, arrays: Arrays) -> tuple[Scores, Arrays]:
    """Raises ValueError unless the sums are over the images that the site said it has."""
    _, val, test = client.counts
    if task.images == "all":
        val, test = 0 * val, client.counts.sum(0)
    elif task.images == "val":
        test = 0 * test
    tests = scores.test, scores.unadapted_test or scores.test, scores.alone_test or scores.test
    if not (scores.val.fits(val) and all(each.fits(test) for each in tests)):
        raise ValueError("its scores do not add up to its images")
    if max(map(abs, scores.gain or [0])) > 2 * val.sum():
        raise ValueError("its gain is more than its images allow")
    if test.any():
        tally.require_histograms(arrays, test)
    require_description(scores.description)
    candidates = task.blueprint.network.candidates if task.personalize else None
    if candidates or "genotype" in scores.description:
        scores.description["genotype"] = _genotype(scores.description["genotype"], candidates)
    return scores, arrays


def _genotype(given: Any, candidates: Sequence[str] | None) -> dict[str, Any]:
    """A search's may become a network, and an operation's name may be code."""
    genotype = genotype_text.from_json(given)
    edges = genotype.normal + genotype.reduce if isinstance(genotype, Genotype) else ()
    if candidates and not (edges and all(edge.operation in candidates for edge in edges)):
        raise ValueError("its genotype is not one of this search")
    return genotype_text.to_json(genotype)


def pooled(
    answers: Iterable[tuple[Member, tuple[Scores, Arrays] | None]],
    roster: Roster,
    unseen: frozenset[int],
    personalized: bool,
    tested: bool,
) -> dict[str, Any] | None:
    """None if too few sites have answered to give a score."""
    scored, histograms = [], np.zeros(tally.histogram_shape(len(roster.classes)))
    for client, answer in answers:
        if answer is not None:
            scored.append((client, answer[0]))
            if answer[0].test.confusion and client.index not in unseen:
                tally.add_histograms(histograms, answer[1])
    scored.sort(key=lambda pair: pair[0].index)
    seen = [pair for pair in scored if pair[0].index not in unseen]
    apart = [pair for pair in scored if pair[0].index in unseen]
    val, test = _total(seen, "val"), _total(seen, "test")
    if not val.confusion or (tested and not test.confusion):
        return None
    if not tested:
        return val.accuracies("val")

    if personalized:
        own = {client.index: _accuracies(client, x) | x.description for client, x in scored}
        found = _over_clients(seen) | {"clients": [own.get(x.index, {}) for x in roster.clients]}
        found |= {f"unseen_{k}": v for k, v in _over_clients(apart).items()} if apart else {}
    else:
        trained_on = sum(client.counts[0] for client, _ in seen)
        found = val.accuracies("val") | test.accuracies("test") | _majority(trained_on, test)
        found |= _total(apart, "test").accuracies("unseen_test") if apart else {}
    found["class_recall"] = list(map(test.recalls().get, range(len(roster.classes))))
    sites = [_site(*pair, unseen) for pair in scored if pair[0].train and pair[1].test.confusion]
    return found | {"auroc": tally.auroc(histograms), **test.errors(), "sites": sites}


def _total(scored: Scored, split: str) -> Tally:
    return Tally.total([getattr(scores, split) for _, scores in scored])


def _over_clients(scored: Scored) -> dict[str, Any]:
    clients = [_accuracies(*pair) for pair in scored]
    names = [name for name in clients[0] if all(name in client for client in clients)]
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


def _accuracies(client: Member, scores: Scores) -> dict[str, Any]:
    found = scores.val.accuracies("val") | scores.test.accuracies("test")
    if scores.unadapted_test:
        found["unadapted_test_accuracy"] = scores.unadapted_test.accuracy()
    if scores.alone_test:
        found |= scores.alone_test.accuracies("alone_test")
    return found | _majority(client.counts[0], scores.test)


def _majority(trained_on: Any, test: Tally) -> dict[str, Any]:
    """The score of always naming the commonest training class."""
    return {"majority_accuracy": test.counts()[int(trained_on.argmax())] / test.counts().total()}


def _site(client: Member, scores: Scores, unseen: frozenset[int]) -> dict[str, Any]:
    """How the model that serves a client does on that client's images."""
    found: dict[str, Any] = {"id": client.id, "unseen": client.index in unseen}
    found |= scores.val.accuracies("val") if scores.val.confusion else {}
    found |= scores.test.accuracies("test")
    return found | {"auroc": scores.test.auroc, **scores.test.errors()}
