import numpy as np
import pytest
from sklearn.linear_model import Ridge

from fednas.heads import ridge, wire
from fednas.heads.ridge import PENALTIES, Features, FeatureSums

CLASSES = 4
EQUAL, UNEQUAL = np.ones(CLASSES), np.array([0.5, 1, 2, 1.5])


def problem(seed, images=60, width=12):
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=images)
    signal = rng.normal(size=(CLASSES, width))[labels] + 2 * rng.normal(size=(images, width))
    rows = 3 + signal * rng.uniform(0.1, 10, width)
    rows[:, 0] = 0.7  # a dead channel
    return Features(rows, labels)


def solved_from_parts(features, weights, parts):
    sums = [FeatureSums.of(Features(features.rows[p], features.labels[p]), weights) for p in parts]
    total = FeatureSums(
        *(sum(values) for values in zip(*(vars(x).values() for x in sums), strict=True))
    )
    return ridge.solve_from_sums(total, weights[features.labels])


def cross_validated(features, weights):
    """Ridge regression by scikit-learn, at the penalty whose hat matrix gives the least GCV."""
    rows, targets = features.rows, np.eye(CLASSES)[features.labels]
    by_image = weights[features.labels]
    shares = by_image / by_image.sum()
    centred = (rows - shares @ rows) * np.sqrt(shares)[:, None]
    variance, images = np.square(centred).sum() / rows.shape[1], 1 / np.square(shares).sum()

    def fitted(penalty):
        return Ridge(penalty * variance).fit(rows, targets, shares).predict(rows)

    def score(penalty):
        gram = centred @ centred.T
        hat = np.linalg.solve(gram + penalty * variance * np.eye(len(gram)), gram)
        spare = 1 - (1 + hat.trace()) / images
        return (
            shares @ np.square(targets - fitted(penalty)).sum(1) / spare**2 if spare > 0.1 else 9e9
        )

    best = min(PENALTIES[::-1], key=score)
    return best, fitted(best)


# At 300 features, the covariance is decomposed within its range only.
@pytest.mark.parametrize(("seed", "width"), [(0, 12), (1, 12), (2, 100), (3, 300)])
@pytest.mark.parametrize("weights", [EQUAL, UNEQUAL])
def test_it_is_centralised_ridge_regression_however_the_images_are_divided(seed, width, weights):
    features = problem(seed, width=width)
    parts = np.split(np.argsort(features.labels), [1, 7 + seed, 40])
    penalty, expected = cross_validated(features, weights)
    assert PENALTIES[0] < penalty < PENALTIES[-1]
    for head in (
        solved_from_parts(features, weights, parts),
        ridge.solve_from_features(features, weights),
    ):
        np.testing.assert_allclose(ridge.outputs(head, features.rows), expected, atol=1e-7)


def test_a_nearly_dead_feature_that_wakes_changes_no_answer():
    features = problem(5)
    features.rows[0, 0] += 1e-3
    head = ridge.solve_from_features(features, EQUAL)
    woken = features.rows + np.eye(features.rows.shape[1])[0]
    np.testing.assert_allclose(
        ridge.outputs(head, woken), ridge.outputs(head, features.rows), atol=1e-3
    )


@pytest.mark.parametrize(("images", "level"), [(1, 0), (5, 0), (7, 0.7)])
def test_features_that_never_vary_give_the_classes_shares(images, level):
    features = Features(np.full((images, 3), level), np.ones(images, dtype=int))
    from_sums = ridge.solve_from_sums(FeatureSums.of(features, np.ones(2)), np.ones(images))
    for head in from_sums, ridge.solve_from_features(features, np.ones(2)):
        assert not head[1:].any()
        assert head[0].tolist() == pytest.approx([0, 1])


def test_the_compact_form_leaves_out_absent_classes_and_comes_back():
    rows, labels = problem(0)
    sums = FeatureSums.of(Features(rows[labels != 2], labels[labels != 2]), UNEQUAL)
    arrays = wire.compact(sums)
    assert arrays[wire.BY_CLASS].shape == (3, 12)
    read = wire.read_compact(arrays, sums.class_weights, 12)
    again = wire.from_additive(sums.class_weights, read[wire.BY_CLASS], read[wire.PRODUCTS])
    np.testing.assert_allclose(again.by_class, sums.by_class, rtol=1e-6)
    np.testing.assert_allclose(again.covariance, sums.covariance, rtol=1e-3, atol=1e-4)
