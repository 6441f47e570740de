"""The confidence interval of the difference between two methods' test scores.

It covers three sources of chance: the seeds, the sites that took part, and the test images. A trial
is one stored run of a method, on one seed. A site is one source of data, such as a hospital, and
may be split into several clients. A measure is "accuracy" or "balanced_accuracy".
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from fednas.report.score_names import BALANCED
from fednas.report.trial import Trial


class ClientDifference(NamedTuple):
    """One method's test score minus another's, at one client."""

    site: str
    weight: float  # of this client in the pooled score
    difference: float


class SeedDifference(NamedTuple):
    """One method's test score minus another's, on one seed."""

    difference: float
    clients: list[ClientDifference]
    test_variance: float  # of the difference, over draws of test images; NaN if unknown


def seed_difference(trial: Trial, reference: Trial, measure: str) -> SeedDifference | None:
    """Subtract the reference's test score from the trial's, overall and at each shared client.

    Returns:
        None if the methods are personalized, and no client was tested in both.
    """
    key = f"test_{measure}"
    clients, reference_clients = trial.scored_clients(measure), reference.scored_clients(measure)
    gaps = {
        name: clients[name][key] - reference_clients[name][key]
        for name in clients
        if name in reference_clients
    }
    if trial.personalized:  # the score is the plain mean over clients
        if not gaps:
            return None
        by_client = [ClientDifference(trial.site_of(name), 1.0, gaps[name]) for name in gaps]
        scores = [side[name] for side in (clients, reference_clients) for name in gaps]
        variance = sum(_score_variance(score, measure) for score in scores) / len(gaps) ** 2
        return SeedDifference(fmean(gaps.values()), by_client, variance)

    # Dealing images to simulated clients does not change which images test a global model.
    by_client = []
    if trial.has_natural_clients:
        by_client = [
            ClientDifference(trial.site_of(name), clients[name]["test"], gaps[name])
            for name in gaps
        ]
    images = sum(client["test"] for client in trial.clients.values() if not client.get("unseen"))
    variance = sum(
        _score_variance({"test": images} | run.results, measure) for run in (trial, reference)
    )
    return SeedDifference(trial.results[key] - reference.results[key], by_client, variance)


def _score_variance(results: Mapping[str, Any], measure: str) -> float:
    """Estimate a test score's binomial variance, class by class for balanced accuracy.

    Callers add two methods' variances, as results.json does not say which images were missed. That
    errs on the wide side, since methods tend to miss the same ones.

    Args:
        results: Of a client or a run: its "test_accuracy", its number of "test" images, and any
            "confusion" as [true class, predicted class, images] triples.

    Returns:
        NaN if the test images were not counted.
    """
    images, hits = Counter[int](), Counter[int]()
    for label, predicted, count in results.get("confusion") or ():
        images[label] += count
        if label == predicted:
            hits[label] += count
    if measure == BALANCED:
        samples = [(hits[label] / count, count) for label, count in images.items()]
    else:
        samples = [(results["test_accuracy"], images.total() or results["test"])]
    if not samples or not all(count for _, count in samples):
        return math.nan
    variances = []
    for accuracy, count in samples:
        # One more hit and miss, so that a perfect score on a few images is not taken as certain.
        smoothed = (accuracy * count + 1) / (count + 2)
        variances.append(smoothed * (1 - smoothed) / count)
    return sum(variances) / len(variances) ** 2


def half_width(seeds: Sequence[SeedDifference], error_rate: float) -> float:
    """Compute half the width of the confidence interval around the mean difference.

    Args:
        seeds: The difference on each of at least two seeds.
        error_rate: How often the interval may miss the true difference, such as 0.05.

    Returns:
        A fraction, like the scores. It is NaN if the test images were not counted.
    """
    from scipy.special import ndtri  # slow to import

    differences = [seed.difference for seed in seeds]
    seed_error = stdev(differences) / math.sqrt(len(seeds))
    from_seeds = _student_margin(seed_error, len(seeds), error_rate)
    # More seeds do not shrink this: they test on the same images, or draw from the same few.
    test_error = math.sqrt(fmean(seed.test_variance for seed in seeds))
    from_images = ndtri(1 - error_rate / 2) * test_error
    from_sites = _site_margin([client for seed in seeds for client in seed.clients], error_rate)
    # The sites' spread includes the test images' noise, so only the larger of the two counts.
    return math.hypot(from_seeds, max(from_images, from_sites))


def _site_margin(clients: Sequence[ClientDifference], error_rate: float) -> float:
    """Compute the interval's half width from the spread between sites, or 0 for a single site.

    The jackknife leaves out one whole site at a time, because the clients of a site are alike.
    """
    sums: dict[str, float] = defaultdict(float)
    weights: dict[str, float] = defaultdict(float)
    for client in clients:
        sums[client.site] += client.weight * client.difference
        weights[client.site] += client.weight
    site_count = len(sums)
    if site_count < 2:
        return 0.0
    total, total_weight = sum(sums.values()), sum(weights.values())
    means_without = [(total - sums[site]) / (total_weight - weights[site]) for site in sums]
    standard_error = stdev(means_without) * (site_count - 1) / math.sqrt(site_count)
    return _student_margin(standard_error, site_count, error_rate)


def _student_margin(standard_error: float, sample_count: int, error_rate: float) -> float:
    """Compute the half width of a two-sided Student's t interval for a mean of so many samples."""
    from scipy.special import stdtrit  # slow to import

    return stdtrit(sample_count - 1, 1 - error_rate / 2) * standard_error
