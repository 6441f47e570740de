import numpy as np
import pytest
from scipy.stats import binomtest

from fednas.evaluation import intervals
from tests.evaluation.simulated import Design, coverage


@pytest.mark.parametrize(("hits", "images"), [(0, 1), (4, 4), (0, 4), (3, 4), (41, 50), (9, 900)])
def test_independent_images_get_scipys_exact_interval(hits, images):
    estimate = intervals.proportion(np.arange(images) < hits, np.arange(images))
    assert estimate == pytest.approx((hits / images, *binomtest(hits, images).proportion_ci()))


@pytest.mark.parametrize("hits", [0, 7, 10])
def test_copies_of_an_image_add_no_evidence(hits):
    right, patients = np.arange(10) < hits, np.arange(10)
    copied = intervals.proportion(right.repeat(20), patients.repeat(20))
    assert copied == pytest.approx(intervals.proportion(right, patients))
    scores, positive = np.random.default_rng(hits).random(10), patients < 4
    copied = intervals.auroc(scores.repeat(20), positive.repeat(20), patients.repeat(20))
    assert copied == pytest.approx(intervals.auroc(scores, positive, patients))


def test_a_paired_difference_is_bonett_and_prices():
    won, lost, images = 9, 3, 50
    first, second = np.arange(images) < won, np.arange(images) >= images - lost
    up, down = (won + 1) / (images + 2), (lost + 1) / (images + 2)
    margin = 1.959964 * np.sqrt((up + down - (up - down) ** 2) / (images + 2))
    weights = intervals.even_weights(images)
    estimate = intervals.paired_difference(first, second, np.arange(images), weights)
    assert estimate == pytest.approx((6 / 50, up - down - margin, up - down + margin))


def test_a_gain_that_rests_on_one_image_or_one_patient_is_not_clear():
    labels = np.repeat([0, 1], [40, 2])
    weights, joined = intervals.balancing_weights(labels), np.ones(42, bool)
    gain = intervals.paired_difference(joined, np.arange(42) < 41, np.arange(42), weights)
    assert gain.low < 0 < gain.value == pytest.approx(0.25)

    alone, weights = np.arange(42) >= 14, intervals.even_weights(42)
    assert intervals.paired_difference(joined, alone, np.arange(42), weights).low > 0
    assert intervals.paired_difference(joined, alone, np.arange(42) // 14, weights).low < 0


@pytest.mark.parametrize(
    "design",
    [
        Design(4, 40),
        Design(4, 40, sensitivity=0.55, specificity=0.98, spread=2),
        Design(4, 40, images=4, likeness=0.95),
        Design(60, 120, images=4, likeness=0.95),
    ],
    ids=str,
)
def test_intervals_hold_the_truth_and_are_not_needlessly_wide(design):
    found = coverage(design, 300)
    # With 300 draws, a true 95% is above 92% but for a chance of 1 in 100.
    assert {name: held for name, (held, _) in found.items() if held < 0.92} == {}
    if design.positives > 4:
        assert max(found[name][0] for name in ("sensitivity", "specificity", "gain")) < 0.99
