"""Pools the sites' own scores of one model into the run's, under the names of results.json.

`CollectedScores` holds the sites' answers, and a `Scored` is one site's: its figures on the splits
"val" and "test", and its images by class. A site withholds any figure over too few images. The
recalls of such "small classes" may then come as a sum over sites (`SmallClasses`).

Unseen clients were held out of training, and are pooled apart from the seen ones. In a personalized
run each client has a model of its own, and clients count alike. Otherwise images count alike.
"""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from fednas.federation import coverage
from fednas.federation.evaluate import CollectedScores, Scored, SmallClasses
from fednas.federation.roster import Member
from fednas.site.scoring import Scores

PROBABILITY_FIGURES = ("auroc", "ece", "ece_by_chance")  # need each image's probabilities


def has_answers(evaluation: CollectedScores, unseen: frozenset[int], splits: Sequence[str]) -> bool:
    """Tell whether, for each of `splits`, some site has answered that has images of that split.

    The clients whose indices are in `unseen` do not count.
    """
    seen = [site for site in evaluation.sites if site.member.index not in unseen]
    return all(any(site.images(split) for site in seen) for split in splits)


def validation_scores(evaluation: CollectedScores, unseen: frozenset[int]) -> dict[str, Any]:
    """Pool the validation accuracies over all sites except those whose indices are in `unseen`.

    Returns:
        The pooled figures by name, with the fields of `coverage` that say who is missing.
    """
    seen = [site for site in evaluation.sites if site.member.index not in unseen]
    pooled = _pool_over_images(seen, "val", evaluation.small_classes)
    scores = pooled | {coverage.VALIDATION: _validation_by_site(seen, personalized=False)}
    unscored = [member.id for member in evaluation.unscored]
    return dict(coverage.with_gaps_marked(scores, unscored, pooled))


def all_scores(
    evaluation: CollectedScores,
    clients: Sequence[Member],
    unseen: frozenset[int],
    personalized: bool,
) -> dict[str, Any]:
    """Pool the validation and test scores into all that results.json says of one round's model.

    Args:
        evaluation: The sites' answers.
        clients: All clients of the run, also those that did not answer.
        unseen: The indices of the unseen clients, whose figures get the prefix "unseen_".
        personalized: Whether each client has scored a model of its own.

    Returns:
        The figures by name, with the fields of `coverage` that say who is missing.
    """
    seen_sites = [site for site in evaluation.sites if site.member.index not in unseen]
    unseen_sites = [site for site in evaluation.sites if site.member.index in unseen]
    classes = clients[0].counts.shape[1]
    seen_scores = _pool_seen(seen_sites, evaluation.small_classes, classes, personalized)
    unseen_scores = {
        f"unseen_{name}": value for name, value in _pool_unseen(unseen_sites, personalized).items()
    }
    scores = seen_scores | unseen_scores | _site_lists(evaluation, clients, unseen, personalized)
    scores[coverage.VALIDATION] = _validation_by_site(seen_sites, personalized)

    missing = {member.index for member in evaluation.unscored}
    if missing:
        scores[coverage.ANSWERS] = evaluation.to_json()
    partial_names: list[str] = []
    if missing - unseen:
        partial_names += seen_scores
    if missing & unseen:
        partial_names += unseen_scores
    unscored = [member.id for member in evaluation.unscored]
    return dict(coverage.with_gaps_marked(scores, unscored, partial_names))


def _pool_seen(
    sites: Sequence[Scored], small: SmallClasses, classes: int, personalized: bool
) -> dict[str, Any]:
    """Return the run's main figures by name: accuracies, recalls, confusion matrix and calibration.

    Args:
        sites: The answers of all but the unseen clients.
        small: The summed recalls of their small classes.
        classes: The number of classes.
        personalized: Whether accuracies are averaged over clients, rather than over images.
    """
    scores = _pool_over_images(sites, "val", small) | _pool_over_images(sites, "test", small)
    if not any(site.images("test") for site in sites):
        return scores
    scores["majority_accuracy"] = _majority_accuracy(sites)
    if personalized:
        scores |= _average_over_clients(sites)
    recalls = _class_recalls(sites, "test", small)
    scores["class_recall"] = [recalls.get(label) for label in range(classes)]
    scores["confusion"] = _confusion(sites)
    return scores | {name: _mean_by_images(sites, name) for name in PROBABILITY_FIGURES}


def _pool_unseen(sites: Sequence[Scored], personalized: bool) -> dict[str, Any]:
    """Pool the unseen clients' accuracies: over clients if `personalized`, or else over images."""
    if personalized:
        return _average_over_clients(sites)
    if any(site.scores.test for site in sites):
        return _pool_over_images(sites, "test", {})
    return {}


def _site_lists(
    evaluation: CollectedScores,
    clients: Sequence[Member],
    unseen: frozenset[int],
    personalized: bool,
) -> dict[str, Any]:
    """Return the fields of results.json that list clients one by one.

    They are "sites", with each one's test figures; "clients", in a personalized run; and
    "withheld_scores", the ids of those with too few test images. The dataset's own test set, which
    is scored as sites after the clients, is in none of them.

    Args:
        evaluation: The sites' answers.
        clients: All clients of the run, also those that did not answer.
        unseen: The indices of the unseen clients.
        personalized: Whether each client has scored a model of its own.
    """
    answers = [site for site in evaluation.sites if site.member.index < len(clients)]
    rows = {site.member.index: _site_row(site, unseen) for site in answers if site.scores.test}
    rows |= {member.index: _unscored_row(member, unseen) for member in evaluation.unscored}
    fields: dict[str, Any] = {
        "sites": [rows[client.index] for client in clients if client.index in rows]
    }
    if personalized:
        by_index = {site.member.index: _client_scores(site) for site in answers}
        fields["clients"] = [by_index.get(client.index, {}) for client in clients]
    withheld = [site.member.id for site in answers if site.images("test") and not site.scores.test]
    if withheld:
        fields["withheld_scores"] = withheld
    return fields


def _validation_by_site(sites: Sequence[Scored], personalized: bool) -> dict[str, Any]:
    """Map each site's id to its validation accuracies and its "weight" in the pooled ones.

    The weight is 1 if the run is `personalized`, and otherwise the site's validation images.
    """
    figures = {}
    for site in sites:
        if site.scores.val:
            weight = 1 if personalized else site.images("val")
            figures[site.member.id] = site.scores.val.named("val") | {"weight": weight}
    return figures


def _count_hits_and_images(
    sites: Sequence[Scored], split: str, small: SmallClasses
) -> tuple[Counter[int], Counter[int]]:
    """Count, by class, the correctly predicted images and all images of a split.

    Only the images that the sites' confusion matrices or the sums in `small` cover are counted.
    """
    hits, images = Counter[int](), Counter[int]()
    for site in sites:
        metrics = site.metrics(split)
        if metrics is None:
            continue
        for label, predicted, count in metrics.confusion:
            images[label] += count
            if label == predicted:
                hits[label] += count
    for name, recall in small.items():
        split_name, _, label_text = name.partition(":")
        if split_name == split:
            images[int(label_text)] += recall.images
            hits[int(label_text)] += recall.hits
    return hits, images


def _class_recalls(sites: Sequence[Scored], split: str, small: SmallClasses) -> dict[int, float]:
    """Return each class's recall on a split, from the sites' figures and the sums in `small`."""
    hits, images = _count_hits_and_images(sites, split, small)
    return {label: hits[label] / images[label] for label in sorted(images)}


def _pool_over_images(sites: Sequence[Scored], split: str, small: SmallClasses) -> dict[str, Any]:
    """Return the accuracy and the balanced accuracy over all the sites' images of a split.

    Args:
        sites: The answers to pool.
        split: "val" or "test", which also starts the two figures' names.
        small: The summed recalls of those sites' small classes.

    Returns:
        Both figures by name. They are None if every site withholds them.
    """
    hits, images = _count_hits_and_images(sites, split, small)
    accuracy = hits.total() / images.total() if images else None
    recalls = _class_recalls(sites, split, small)
    balanced = fmean(recalls.values()) if recalls else None

    # A site's accuracy covers its small classes too, so it may cover more images than those counts.
    figures = [(site.metrics(split), site.images(split)) for site in sites]
    sent = [(metrics, count) for metrics, count in figures if metrics]
    sent_images = sum(count for _, count in sent)
    if sent_images > images.total():
        accuracy = sum(round(metrics.accuracy * count) for metrics, count in sent) / sent_images
    # If a class has no recall, a mean over the others would reward ignoring rare classes.
    classes = np.count_nonzero(np.sum([site.counts[split] for site in sites], 0))
    if sent and len(recalls) < classes:
        balanced = fmean(metrics.balanced_accuracy for metrics, _ in sent)
    return {f"{split}_accuracy": accuracy, f"{split}_balanced_accuracy": balanced}


def _average_over_clients(sites: Sequence[Scored]) -> dict[str, Any]:
    """Average each accuracy over the clients, all counting alike, and add the tests' spread."""
    clients = [_accuracies(site) for site in sites]
    names = dict.fromkeys(name for client in clients for name in client)
    scores: dict[str, Any] = {
        name: fmean(client[name] for client in clients if name in client) for name in names
    }
    tests = [site.scores.test.accuracy for site in sites if site.scores.test]
    if not tests:
        return scores
    images = [site.images("test") for site in sites if site.scores.test]
    scores["test_weighted_accuracy"] = fmean(tests, images)
    scores["test_deviation"] = pstdev(tests)
    scores["test_worst_tenth"] = fmean(sorted(tests)[: math.ceil(len(tests) / 10)])
    if "unadapted_test_accuracy" in scores:
        scores["adaptation_gain"] = scores["test_accuracy"] - scores["unadapted_test_accuracy"]
    return scores


def _accuracies(site: Scored) -> dict[str, float]:
    """Return all accuracies that a client has sent, by their names in results.json.

    "unadapted" is the global model before it was adapted to the client, and "alone" a model made
    from the client's own images only.
    """
    scores = site.scores
    accuracies: dict[str, float] = {}
    if scores.val:
        accuracies |= scores.val.named("val")
    if scores.test:
        accuracies |= scores.test.named("test")
        if scores.unadapted_test:
            accuracies["unadapted_test_accuracy"] = scores.unadapted_test.accuracy
        elif not site.member.train:  # it has nothing to adapt on
            accuracies["unadapted_test_accuracy"] = scores.test.accuracy
        if scores.alone_test:
            accuracies |= scores.alone_test.named("alone_test")
        accuracies["majority_accuracy"] = _majority_accuracy([site])
    return accuracies


def _client_scores(site: Scored) -> dict[str, Any]:
    """Return a client's entry in results.json: its accuracies, and how it describes its model."""
    return _accuracies(site) | _gain_intervals(site.scores) | site.scores.description


def _gain_intervals(scores: Scores) -> dict[str, float]:
    """Name the ends of the 95% intervals of a site's gain over training alone, if it sent any."""
    if not (scores.gain and scores.test and scores.alone_test):
        return {}
    ends = {}
    for measure, (low, high) in scores.gain:
        ends[f"gain_{measure}_low"] = low
        ends[f"gain_{measure}_high"] = high
    return ends


def _majority_accuracy(sites: Sequence[Scored]) -> float:
    """Return the test accuracy of always predicting the sites' commonest training class.

    If they have no training images, their commonest test class is predicted.
    """
    train_counts = np.sum([site.member.counts[0] for site in sites], 0)
    test_counts = np.sum([site.counts["test"] for site in sites], 0)
    commonest = train_counts.argmax() if train_counts.any() else test_counts.argmax()
    return float(test_counts[commonest] / test_counts.sum())


def _confusion(sites: Sequence[Scored]) -> list[list[int]]:
    """Add up the sites' test confusion matrices, as [true class, predicted class, images] cells."""
    cells: Counter[tuple[int, int]] = Counter()
    for site in sites:
        if site.scores.test:
            for label, predicted, images in site.scores.test.confusion:
                cells[label, predicted] += images
    return [[*cell, cells[cell]] for cell in sorted(cells)]


def _mean_by_images(sites: Sequence[Scored], name: str) -> float | None:
    """Average a test figure, such as "auroc", over the sites that sent it, weighted by images.

    Pooling it exactly would take each image's probabilities. Returns None if no site sent it.
    """
    senders = [site for site in sites if getattr(site.scores.test, name, None) is not None]
    if not senders:
        return None
    figures = [getattr(site.scores.test, name) for site in senders]
    return fmean(figures, [site.images("test") for site in senders])


def _site_row(site: Scored, unseen: frozenset[int]) -> dict[str, Any]:
    """Return a site's entry in "sites" of results.json: how its model does on its own images.

    The entry also says whether the site's index is among the `unseen`.
    """
    val, test = site.scores.val, site.scores.test
    assert test is not None
    row: dict[str, Any] = {"id": site.member.id, "unseen": site.member.index in unseen}
    if val:
        row |= val.named("val")
    row |= test.named("test") | {name: getattr(test, name) for name in PROBABILITY_FIGURES}
    return row | {"test_images": site.images("test"), "confusion": _confusion([site])}


def _unscored_row(member: Member, unseen: frozenset[int]) -> dict[str, Any]:
    """Return the entry in "sites" of results.json for a site that gave no answer, without figures.

    The entry also says whether the site's index is among the `unseen`.
    """
    figures = dict.fromkeys(("test_accuracy", "test_balanced_accuracy", *PROBABILITY_FIGURES))
    row = {"id": member.id, "unseen": member.index in unseen, coverage.UNSCORED: True}
    return row | figures | {"test_images": member.sizes[2], "confusion": []}
