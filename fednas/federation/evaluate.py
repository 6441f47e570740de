"""Scores over all sites, from each site's own figures."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any, NamedTuple

import numpy as np
import torch

from fednas.federation.channel import Channel, Request
from fednas.federation.roster import Member
from fednas.federation.sums import add_up
from fednas.federation.total import Term, Total
from fednas.site.metrics import Metrics
from fednas.site.scoring import Score, Scores, require_description, small_classes
from fednas.spaces import genotype_text
from fednas.spaces.genotype import Genotype
from fednas.tensors import Layout

SPLITS = ("val", "test")
PROBABILITY_FIGURES = ("auroc", "ece", "ece_by_chance")


class Scored(NamedTuple):
    """One site's answer, with the images by class that it is about."""

    member: Member
    scores: Scores
    counts: Mapping[str, np.ndarray]  # by split

    def images(self, split: str) -> int:
        return int(self.counts[split].sum())

    def metrics(self, split: str) -> Metrics | None:
        return getattr(self.scores, split)


class Evaluation(NamedTuple):
    sites: list[Scored]  # by their numbers
    small_classes: Total  # the recalls that single sites have too few images to tell


def evaluate(channel: Channel, requests: Iterable[Request], unseen: frozenset[int]) -> Evaluation:
    """Send `Score` tasks, and gather the answers that can be true."""
    counts: dict[int, dict[str, np.ndarray]] = {}  # by site and split

    def term(request: Request) -> Term:
        task, member = request.task, channel.roster.member(request.task.site)
        assert isinstance(task, Score)
        by_split = counts[member.index] = _scored_counts(task, member)
        names: list[str] = []
        if channel.secure and member.index not in unseen:
            for split in SPLITS:
                names += small_classes(split, by_split[split], member.min_images)
        return Term(
            request._replace(read=lambda *_: None),  # in the clear, nothing is added
            _scalars(names),
            lambda scores: _check(task, Scored(member, scores, by_split), channel.roster.simulated),
        )

    labels = range(len(channel.roster.classes) if channel.secure else 0)
    layout = _scalars([f"{split}:{label}" for split in SPLITS for label in labels])
    total = add_up(channel, "recalls", layout, map(term, requests))
    sites = [
        Scored(channel.roster.member(site), total.answers[site], counts[site])
        for site in sorted(total.answers)
    ]
    return Evaluation(sites, total)


def validation_scores(evaluation: Evaluation, unseen: frozenset[int]) -> dict[str, Any] | None:
    """Pool the validation images. Gives None if no site that trains has answered."""
    seen = [site for site in evaluation.sites if site.member.index not in unseen]
    if not any(site.images("val") for site in seen):
        return None
    return _pooled(seen, "val", evaluation.small_classes)


def all_scores(
    evaluation: Evaluation,
    clients: Sequence[Member],
    unseen: frozenset[int],
    personalized: bool,
) -> dict[str, Any] | None:
    """Give the scores of results.json, or None if too few sites have answered."""
    seen = [site for site in evaluation.sites if site.member.index not in unseen]
    apart = [site for site in evaluation.sites if site.member.index in unseen]
    if not all(any(site.images(split) for site in seen) for split in SPLITS):
        return None
    small = evaluation.small_classes
    scores = _pooled(seen, "val", small) | _pooled(seen, "test", small)
    scores["majority_accuracy"] = _majority_accuracy(seen)
    if personalized:
        scores |= _over_clients(seen)
        by_site = {site.member.index: _client_scores(site) for site in evaluation.sites}
        scores["clients"] = [by_site.get(client.index, {}) for client in clients]
        scores |= {f"unseen_{name}": value for name, value in _over_clients(apart).items()}
    elif any(site.scores.test for site in apart):
        scores |= {f"unseen_{name}": value for name, value in _pooled(apart, "test").items()}

    recalls = _recalls(seen, "test", small)
    scores["class_recall"] = [recalls.get(label) for label in range(clients[0].counts.shape[1])]
    scores["confusion"] = _confusion(seen)
    scores |= {name: _mean_by_images(seen, name) for name in PROBABILITY_FIGURES}
    real = [site for site in evaluation.sites if site.member.index < len(clients)]
    scores["sites"] = [_site_scores(site, unseen) for site in real if site.scores.test]
    if withheld := [
        site.member.id for site in real if site.images("test") and not site.scores.test
    ]:
        scores["withheld_scores"] = withheld
    return scores


def _scored_counts(task: Score, member: Member) -> dict[str, np.ndarray]:
    _, val, test = member.counts
    if task.images == "all":
        return {"val": np.zeros_like(val), "test": member.counts.sum(0)}
    return {"val": val, "test": np.zeros_like(test) if task.images == "val" else test}


def _scalars(names: Sequence[str]) -> Layout:
    return Layout.of_shapes(dict.fromkeys(names, ()), torch.float64)


def _check(task: Score, site: Scored, simulated: bool) -> None:
    """Raise ValueError unless the figures are about the images that the site said it has."""
    min_images, description = site.member.min_images, site.scores.description
    for split in SPLITS:
        metrics, has_enough = site.metrics(split), site.images(split) >= min_images
        # A real site may have come back with a higher --min-images.
        if metrics is None:
            fits = not (simulated and has_enough)
        else:
            fits = site.images(split) > 0 and metrics.fits(
                site.counts[split], min_images, simulated
            )
        if not fits:
            raise ValueError("its scores do not add up to its images")
    require_description(description)
    candidates = task.blueprint.network.candidates if task.personalize else None
    if candidates or "genotype" in description:
        description["genotype"] = _checked_genotype(description["genotype"], candidates)


def _checked_genotype(fields: Any, candidates: Sequence[str] | None) -> dict[str, Any]:
    """A search's may become a network, and an operation's name may be code."""
    genotype = genotype_text.from_json(fields)
    edges = genotype.normal + genotype.reduce if isinstance(genotype, Genotype) else ()
    if candidates and not (edges and all(edge.operation in candidates for edge in edges)):
        raise ValueError("its genotype is not one of this search")
    return genotype_text.to_json(genotype)


def _hits_and_images(
    sites: Sequence[Scored], split: str, small: Total | None
) -> tuple[Counter[int], Counter[int]]:
    """Count both by class, over the images that some figure or total covers."""
    hits, images = Counter[int](), Counter[int]()
    for site in sites:
        metrics = site.metrics(split)
        for label, predicted, count in metrics.confusion if metrics else ():
            images[label] += count
            if label == predicted:
                hits[label] += count
    for name in small.layout.names if small else ():
        its_split, _, label_text = name.partition(":")
        if small and its_split == split and (count := round(small.weight_of(name))):
            images[int(label_text)] += count
            hits[int(label_text)] += min(count, max(0, round(float(small.sum_of(name)))))
    return hits, images


def _recalls(sites: Sequence[Scored], split: str, small: Total | None) -> dict[int, float]:
    hits, images = _hits_and_images(sites, split, small)
    return {label: hits[label] / images[label] for label in sorted(images)}


def _pooled(sites: Sequence[Scored], split: str, small: Total | None = None) -> dict[str, Any]:
    """Give the accuracies over all these sites' images, or None where all withhold them."""
    hits, images = _hits_and_images(sites, split, small)
    accuracy = hits.total() / images.total() if images else None
    recalls = _recalls(sites, split, small)
    balanced = fmean(recalls.values()) if recalls else None

    # A site's accuracy covers its small classes too.
    figures = [(site.metrics(split), site.images(split)) for site in sites]
    told = [(metrics, count) for metrics, count in figures if metrics]
    told_images = sum(count for _, count in told)
    if told_images > images.total():
        accuracy = sum(round(metrics.accuracy * count) for metrics, count in told) / told_images
    # A mean over the large classes alone would reward ignoring the rare ones.
    classes = np.count_nonzero(np.sum([site.counts[split] for site in sites], 0))
    if told and len(recalls) < classes:
        balanced = fmean(metrics.balanced_accuracy for metrics, _ in told)
    return {f"{split}_accuracy": accuracy, f"{split}_balanced_accuracy": balanced}


def _over_clients(sites: Sequence[Scored]) -> dict[str, Any]:
    """Average the clients' scores, each client counting alike."""
    clients = [_accuracies(site) for site in sites]
    names = dict.fromkeys(name for client in clients for name in client)
    scores: dict[str, Any] = {
        name: fmean(client[name] for client in clients if name in client) for name in names
    }
    tested = {site.member.index: site.scores.test for site in sites}
    if tests := [metrics.accuracy for metrics in tested.values() if metrics]:
        images = [site.images("test") for site in sites if site.scores.test]
        scores["test_weighted_accuracy"] = fmean(tests, images)
        scores["test_deviation"] = pstdev(tests)
        scores["test_worst_tenth"] = fmean(sorted(tests)[: math.ceil(len(tests) / 10)])
    if tests and "unadapted_test_accuracy" in scores:
        scores["adaptation_gain"] = scores["test_accuracy"] - scores["unadapted_test_accuracy"]
    return scores


def _accuracies(site: Scored) -> dict[str, float]:
    scores, accuracies = site.scores, dict[str, float]()
    if scores.val:
        accuracies |= scores.val.named("val")
    if scores.test:
        accuracies |= scores.test.named("test")
        if scores.unadapted_test:
            accuracies["unadapted_test_accuracy"] = scores.unadapted_test.accuracy
        if scores.alone_test:
            accuracies |= scores.alone_test.named("alone_test")
        accuracies["majority_accuracy"] = _majority_accuracy([site])
    return accuracies


def _client_scores(site: Scored) -> dict[str, Any]:
    return _accuracies(site) | site.scores.description


def _majority_accuracy(sites: Sequence[Scored]) -> float:
    """The score of always predicting the commonest training class."""
    trained_on = np.sum([site.member.counts[0] for site in sites], 0)
    tested_on = np.sum([site.counts["test"] for site in sites], 0)
    return float(tested_on[trained_on.argmax()] / tested_on.sum())


def _confusion(sites: Sequence[Scored]) -> list[list[int]]:
    cells: Counter[tuple[int, int]] = Counter()
    for site in sites:
        for label, predicted, images in site.scores.test.confusion if site.scores.test else ():
            cells[label, predicted] += images
    return [[*cell, cells[cell]] for cell in sorted(cells)]


def _mean_by_images(sites: Sequence[Scored], name: str) -> float | None:
    """Pooling such a figure exactly would take each image's probabilities."""
    told = [site for site in sites if getattr(site.scores.test, name, None) is not None]
    if not told:
        return None
    figures = [getattr(site.scores.test, name) for site in told]
    return fmean(figures, [site.images("test") for site in told])


def _site_scores(site: Scored, unseen: frozenset[int]) -> dict[str, Any]:
    """How the model that serves a site does on that site's images."""
    val, test = site.scores.val, site.scores.test
    assert test is not None
    scores: dict[str, Any] = {"id": site.member.id, "unseen": site.member.index in unseen}
    if val:
        scores |= val.named("val")
    scores |= test.named("test") | {name: getattr(test, name) for name in PROBABILITY_FIGURES}
    return scores | {"test_images": site.images("test"), "confusion": _confusion([site])}
