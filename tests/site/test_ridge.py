from functools import reduce
from operator import add

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from fednas.site.ridge import PENALTIES, Sums, solve

CLASSES = 4


def problem(seed, images=60, width=12):
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=images)
    signal = rng.normal(size=(CLASSES, width))[labels] + 2 * rng.normal(size=(images, width))
    features = 3 + signal * rng.uniform(0.1, 10, width)
    features[:, 0] = 0.7  # a dead channel
    return features, labels


@pytest.mark.parametrize(("seed", "width"), [(0, 12), (1, 12), (2, 100)])
@pytest.mark.parametrize("weights", [np.ones(CLASSES), np.array([0.5, 1, 2, 1.5])])
def test_it_is_centralised_ridge_regression_however_the_images_are_divided(seed, width, weights):
    features, labels = problem(seed, width=width)
    parts = np.split(np.argsort(labels), [1, 7 + seed, 40])
    head = solve(reduce(add, (Sums.of(features[p], labels[p], weights) for p in parts)))

    each = weights[labels]
    variance = np.cov(features.T, aweights=each, ddof=0).diagonal().mean()
    ridge = Ridge(head.penalty * variance * each.sum())
    theirs = ridge.fit(features, np.eye(CLASSES)[labels], each)
    np.testing.assert_allclose(
        features @ head.weight + head.bias, theirs.predict(features), atol=1e-8
    )


def test_the_penalty_minimises_generalised_cross_validation():
    features, labels = problem(3)
    x = (features - features.mean(0)) / np.sqrt(features.var(0).mean())
    y, n = np.eye(CLASSES)[labels], len(labels)

    def score(penalty):
        hat = 1 / n + x @ np.linalg.solve(x.T @ x + n * penalty * np.eye(x.shape[1]), x.T)
        return np.sum((y - hat @ y) ** 2) / (n - hat.trace()) ** 2

    chosen = solve(Sums.of(features, labels, np.ones(CLASSES))).penalty
    assert PENALTIES[0] < chosen == min(PENALTIES, key=score) < PENALTIES[-1]


def test_a_nearly_dead_feature_that_wakes_changes_no_answer():
    features, labels = problem(5)
    features[0, 0] += 1e-3
    head = solve(Sums.of(features, labels, np.ones(CLASSES)))
    woken = features + np.eye(features.shape[1])[0]
    np.testing.assert_allclose(woken @ head.weight, features @ head.weight, atol=1e-3)


def test_sums_give_the_error_on_other_images():
    (features, labels), ones = problem(4), np.ones(CLASSES)
    head = solve(Sums.of(features[:40], labels[:40], ones))
    misses = features[40:] @ head.weight + head.bias - np.eye(CLASSES)[labels[40:]]
    found = head.error(Sums.of(features[40:], labels[40:], ones))
    assert found == pytest.approx((misses**2).sum(1).mean())


@pytest.mark.parametrize(("images", "level"), [(1, 0), (5, 0), (7, 0.7)])
def test_features_that_never_vary_give_the_classes_shares(images, level):
    head = solve(Sums.of(np.full((images, 3), level), np.ones(images, dtype=int), np.ones(2)))
    assert (head.weight.any(), head.bias.tolist()) == (False, [0, 1])


@pytest.mark.parametrize(
    "spoil",
    [lambda x: x[:-1], lambda x: -x, lambda x: 2 * x, lambda x: np.append(x[:-1], x[-1:] * 0, 0)],
    ids=["short", "negative", "other images", "more than any features give"],
)
def test_sums_come_back_unless_no_images_could_have_given_them(spoil):
    sums = Sums.of(*problem(0), np.ones(CLASSES))
    arrays, shape = sums.arrays("train"), sums.fy.shape
    read = Sums.read(arrays, "train", shape, images=60)
    np.testing.assert_allclose(np.hstack([read.ff, read.fy]), np.hstack([sums.ff, sums.fy]))
    with pytest.raises(ValueError, match="its sums"):
        Sums.read(arrays | {"train:ff": spoil(arrays["train:ff"])}, "train", shape, images=60)
