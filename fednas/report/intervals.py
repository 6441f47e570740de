"""How far a difference between two methods could move with other seeds, sites and test images."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from fednas.report.trial import BALANCED, Trial


class Paired(NamedTuple):
    """Two methods on one seed."""

    difference: float
    clients: list[tuple[str, float, float]]  # each one's site, weight and difference
    test_variance: float  # of the difference, over draws of test images; NaN if unknown


def paired(ours: Trial, theirs: Trial, measure: str) -> Paired | None:
    score, own, other = f"test_{measure}", ours.scores(measure), theirs.scores(measure)
    gaps = {name: own[name][score] - other[name][score] for name in own if name in other}
    if ours.personalized:
        clients = [(ours.site_of(name), 1.0, gap) for name, gap in gaps.items()]
        total = sum(_variance(each[name], measure) for each in (own, other) for name in gaps)
        return Paired(fmean(gaps.values()), clients, total / len(gaps) ** 2) if gaps else None
    # Dealing images to simulated clients does not change which images test a global model.
    clients = [(ours.site_of(name), own[name]["test"], gaps[name]) for name in gaps if ours.natural]
    images = {"test": sum(each["test"] for each in ours.clients.values() if not each.get("unseen"))}
    total = sum(_variance(images | each.results, measure) for each in (ours, theirs))
    return Paired(ours.results[score] - theirs.results[score], clients, total)


def _variance(scores: Mapping[str, Any], measure: str) -> float:
    """Binomial, by class for a balanced score.

    Two methods' variances are added, as no run stores which images it missed. That errs on the
    wide side, since methods tend to miss the same ones.
    """
    images, hits = Counter[int](), Counter[int]()
    for true, named, count in scores.get("confusion") or ():
        images[true] += count
        hits[true] += count * (true == named)
    if measure == BALANCED:
        cells = [(hits[true] / count, count) for true, count in images.items()]
    else:
        cells = [(scores["test_accuracy"], count) for count in [images.total() or scores["test"]]]
    if not cells or not cells[0][1]:
        return math.nan
    # One more hit and miss, so that a perfect score on a few images is not taken as certain.
    shares = [((share * count + 1) / (count + 2), count) for share, count in cells]
    return sum(share * (1 - share) / count for share, count in shares) / len(cells) ** 2


def margin(seeds: Sequence[Paired], risk: float) -> float:
    """Half of an interval that misses the true difference with at most that chance."""
    from scipy.special import ndtri, stdtrit  # slow to import

    def student(error: float, samples: int) -> float:
        return stdtrit(samples - 1, 1 - risk / 2) * error

    means = [seed.difference for seed in seeds]
    of_seeds = student(stdev(means) / math.sqrt(len(means)), len(means))
    # More seeds do not shrink this: they test on the same images, or draw from the same few.
    of_data = ndtri(1 - risk / 2) * math.sqrt(fmean(seed.test_variance for seed in seeds))
    sums: dict[str, float] = {}
    weights: dict[str, float] = {}
    for site, weight, difference in (client for seed in seeds for client in seed.clients):
        sums[site] = sums.get(site, 0) + weight * difference
        weights[site] = weights.get(site, 0) + weight
    if (sites := len(sums)) > 1:
        # The jackknife leaves out whole sites. Their spread holds the test images' noise too.
        total, weight = sum(sums.values()), sum(weights.values())
        without = [(total - sums[site]) / (weight - weights[site]) for site in sums]
        of_data = max(of_data, student(stdev(without) * (sites - 1) / math.sqrt(sites), sites))
    return math.hypot(of_seeds, of_data)
