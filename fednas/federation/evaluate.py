"""Scores over all sites, from each site's own figures."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any, NamedTuple

import numpy as np
import torch

from fednas.federation import coverage
from fednas.federation.channel import Channel, Request
from fednas.federation.roster import Member, Roster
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


class Recall(NamedTuple):
    hits: int
    images: int


SmallClasses = Mapping[str, Recall]  # by split and label, such as "test:3"


class Evaluation(NamedTuple):
    """The sites' answers about one model."""

    sites: list[Scored]  # by their numbers
    small_classes: SmallClasses  # the recalls that single sites have too few images to tell
    unscored: Sequence[Member] = ()  # asked in vain

    def to_json(self) -> dict[str, Any]:
        sites = [
            {
                "site": site.member.index,
                "scores": site.scores.model_dump(mode="json", exclude_defaults=True),
                "counts": {split: site.counts[split].tolist() for split in SPLITS},
            }
            for site in self.sites
        ]
        small = {name: recall._asdict() for name, recall in self.small_classes.items()}
        return {"sites": sites, "small_classes": small}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any], roster: Roster) -> "Evaluation":
        sites = [
            Scored(
                roster.member(site["site"]),
                Scores.model_validate(site["scores"]),
                {split: np.array(site["counts"][split]) for split in SPLITS},
            )
            for site in fields["sites"]
        ]
        small = {name: Recall(**recall) for name, recall in fields["small_classes"].items()}
        return cls(sites, small)

    def with_late(self, late: "Evaluation") -> "Evaluation":
        """Add the answers of sites that were asked again."""
        sites = sorted(self.sites + late.sites, key=lambda site: site.member.index)
        return Evaluation(sites, self.small_classes, late.unscored)


def evaluate(channel: Channel, requests: Iterable[Request], unseen: frozenset[int]) -> Evaluation:
    """Send `Score` tasks, and gather the answers that can be true."""
    roster = channel.roster
    counts: dict[int, dict[str, np.ndarray]] = {}  # by site and split

    def term(request: Request) -> Term:
        task, member = request.task, roster.member(request.task.site)
        assert isinstance(task, Score)
        by_split = counts[member.index] = _scored_counts(task, member)
        names: list[str] = []
        if channel.secure and member.index not in unseen:
            for split in SPLITS:
                names += small_classes(split, by_split[split], member.min_images)
        return Term(
            request._replace(read=lambda *_: None),  # in the clear, nothing is added
            _scalars(names),
            lambda scores: _check(task, Scored(member, scores, by_split), roster.simulated),
        )

    labels = range(len(roster.classes) if channel.secure else 0)
    layout = _scalars([f"{split}:{label}" for split in SPLITS for label in labels])
    total = add_up(channel, "recalls", layout, map(term, requests))
    sites = [
        Scored(roster.member(site), total.answers[site], counts[site])
        for site in sorted(total.answers)
    ]
    unscored = [roster.member(site) for site in sorted(counts) if site not in total.answers]
    return Evaluation(sites, _small_classes(total), unscored)


def has_answers(evaluation: Evaluation, unseen: frozenset[int], splits: Sequence[str]) -> bool:
    """Tell whether, for each of those splits, a site that counts has answered."""
    seen = [site for site in evaluation.sites if site.member.index not in unseen]
    return all(any(site.images(split) for site in seen) for split in splits)


def validation_scores(evaluation: Evaluation, unseen: frozenset[int]) -> dict[str, Any]:
    """Pool the validation images of the sites that train."""
    seen = [site for site in evaluation.sites if site.member.index not in unseen]
    pooled = _pooled(seen, "val", evaluation.small_classes)
    scores = pooled | {coverage.VALIDATION: _validation_by_site(seen, personalized=False)}
    unscored = [member.id for member in evaluation.unscored]
    return dict(coverage.with_gaps_marked(scores, unscored, pooled))


def all_scores(
    evaluation: Evaluation,
    clients: Sequence[Member],
    unseen: frozenset[int],
    personalized: bool,
) -> dict[str, Any]:
    """Give the scores of results.json, and the fields of `coverage`."""
    seen = [site for site in evaluation.sites if site.member.index not in unseen]
    apart = [site for site in evaluation.sites if site.member.index in unseen]
    of_seen = _of_seen(seen, evaluation.small_classes, clients[0].counts.shape[1], personalized)
    of_unseen = {f"unseen_{name}": value for name, value in _of_unseen(apart, personalized).items()}
    scores = of_seen | of_unseen | _by_site(evaluation, clients, unseen, personalized)
    scores[coverage.VALIDATION] = _validation_by_site(seen, personalized)

    missing = {member.index for member in evaluation.unscored}
    if missing:
        scores[coverage.ANSWERS] = evaluation.to_json()
    partial = [*(of_seen if missing - unseen else ()), *(of_unseen if missing & unseen else ())]
    unscored = [member.id for member in evaluation.unscored]
    return dict(coverage.with_gaps_marked(scores, unscored, partial))


def _of_seen(
    seen: Sequence[Scored], small: SmallClasses, classes: int, personalized: bool
) -> dict[str, Any]:
    scores = _pooled(seen, "val", small) | _pooled(seen, "test", small)
    if not any(site.images("test") for site in seen):
        return scores
    scores["majority_accuracy"] = _majority_accuracy(seen)
    if personalized:
        scores |= _over_clients(seen)
    recalls = _recalls(seen, "test", small)
    scores["class_recall"] = [recalls.get(label) for label in range(classes)]
    scores["confusion"] = _confusion(seen)
    return scores | {name: _mean_by_images(seen, name) for name in PROBABILITY_FIGURES}


def _of_unseen(apart: Sequence[Scored], personalized: bool) -> dict[str, Any]:
    if personalized:
        return _over_clients(apart)
    return _pooled(apart, "test", {}) if any(site.scores.test for site in apart) else {}


def _by_site(
    evaluation: Evaluation, clients: Sequence[Member], unseen: frozenset[int], personalized: bool
) -> dict[str, Any]:
    """The fields that list sites. The dataset's own test set is none."""
    real = [site for site in evaluation.sites if site.member.index < len(clients)]
    rows = {site.member.index: _site_scores(site, unseen) for site in real if site.scores.test}
    rows |= {member.index: _empty_row(member, unseen) for member in evaluation.unscored}
    scores: dict[str, Any] = {"sites": [rows[x.index] for x in clients if x.index in rows]}
    if personalized:
        by_index = {site.member.index: _client_scores(site) for site in real}
        scores["clients"] = [by_index.get(client.index, {}) for client in clients]
    if withheld := [site for site in real if site.images("test") and not site.scores.test]:
        scores["withheld_scores"] = [site.member.id for site in withheld]
    return scores


def _validation_by_site(seen: Sequence[Scored], personalized: bool) -> dict[str, Any]:
    figures = {}
    for site in seen:
        if site.scores.val:
            weight = 1 if personalized else site.images("val")
            figures[site.member.id] = site.scores.val.named("val") | {"weight": weight}
    return figures


def _small_classes(total: Total) -> SmallClasses:
    recalls = {}
    for name in total.layout.names:
        if images := round(total.weight_of(name)):
            hits = min(images, max(0, round(float(total.sum_of(name)))))
            recalls[name] = Recall(hits, images)
    return recalls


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
    if any(low > high for _, (low, high) in site.scores.gain or ()):
        raise ValueError("the interval of its gain ends before it begins")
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
    sites: Sequence[Scored], split: str, small: SmallClasses
) -> tuple[Counter[int], Counter[int]]:
    """Count both by class, over the images that some figure or total covers."""
    hits, images = Counter[int](), Counter[int]()
    for site in sites:
        metrics = site.metrics(split)
        for label, predicted, count in metrics.confusion if metrics else ():
            images[label] += count
            if label == predicted:
                hits[label] += count
    for name, recall in small.items():
        split_name, _, label_text = name.partition(":")
        if split_name == split:
            images[int(label_text)] += recall.images
            hits[int(label_text)] += recall.hits
    return hits, images


def _recalls(sites: Sequence[Scored], split: str, small: SmallClasses) -> dict[int, float]:
    hits, images = _hits_and_images(sites, split, small)
    return {label: hits[label] / images[label] for label in sorted(images)}


def _pooled(sites: Sequence[Scored], split: str, small: SmallClasses) -> dict[str, Any]:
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
        elif not site.member.train:  # it has nothing to adapt on
            accuracies["unadapted_test_accuracy"] = scores.test.accuracy
        if scores.alone_test:
            accuracies |= scores.alone_test.named("alone_test")
        accuracies["majority_accuracy"] = _majority_accuracy([site])
    return accuracies


def _client_scores(site: Scored) -> dict[str, Any]:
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
    """The score of always predicting the commonest training class, or else test class."""
    trained_on = np.sum([site.member.counts[0] for site in sites], 0)
    tested_on = np.sum([site.counts["test"] for site in sites], 0)
    commonest = trained_on.argmax() if trained_on.any() else tested_on.argmax()
    return float(tested_on[commonest] / tested_on.sum())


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


def _empty_row(member: Member, unseen: frozenset[int]) -> dict[str, Any]:
    """What stands in `_site_scores`'s place for a site that was not scored."""
    figures = dict.fromkeys(("test_accuracy", "test_balanced_accuracy", *PROBABILITY_FIGURES))
    row = {"id": member.id, "unseen": member.index in unseen, coverage.UNSCORED: True}
    return row | figures | {"test_images": member.sizes[2], "confusion": []}
