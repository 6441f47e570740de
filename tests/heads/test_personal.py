import numpy as np
import pytest
from scipy.special import softmax

from fednas.data.images import Shard
from fednas.heads import personal, ridge
from fednas.heads.personal import PULLS, Validation
from fednas.heads.ridge import Features
from fednas.heads.sampling import Sample, fitting_weights, sample_size

WIDTH = 40


def drawn(rng, centres, counts, noise=1.0):
    labels = np.repeat(np.arange(len(counts)), counts)
    return Features(centres[labels] + noise * rng.normal(size=(len(labels), WIDTH)), labels)


def common_head(features, balanced=True):
    counts = np.bincount(features.labels)
    return ridge.solve_from_features(features, fitting_weights(counts, counts, balanced))


def recalls(head, features):
    hits = ridge.outputs(head, features.rows).argmax(1) == features.labels
    return np.bincount(features.labels, hits) / np.bincount(features.labels)


@pytest.mark.parametrize("images", [10, 40])  # fewer than the features, and more
def test_a_sites_head_solves_ridge_regression_on_the_common_heads_residuals(images):
    rng = np.random.default_rng(0)
    train = drawn(rng, rng.normal(size=(3, WIDTH)), [images] * 3)
    common = rng.normal(size=(WIDTH + 1, 3))  # far off, so that no shrinking of targets applies
    heads = personal.fit_site_heads(train, common, balanced=False)
    residuals = np.eye(3)[train.labels] - ridge.outputs(common, train.rows)
    residuals = (residuals - residuals.mean(1, keepdims=True)) * images / (images + 3)
    centred = train.rows - train.rows.mean(0)
    assert np.array_equal(heads[0], common)
    for pull, head in zip(PULLS, heads[1:], strict=True):
        penalty = pull * train.rows.var(0).sum() * np.eye(WIDTH)
        expected = np.linalg.solve(centred.T @ centred + penalty, centred.T @ residuals)
        np.testing.assert_allclose(head[1:] - common[1:], expected, atol=1e-9)


def test_a_class_that_the_site_lacks_keeps_what_the_others_taught():
    rng = np.random.default_rng(0)
    centres = 0.4 * rng.normal(size=(3, WIDTH))
    common, new = common_head(drawn(rng, centres, [150] * 3)), drawn(rng, centres, [500] * 3)
    for head in personal.fit_site_heads(drawn(rng, centres, [80, 80]), common, balanced=True):
        np.testing.assert_array_equal(head[:, 2], common[:, 2])
        np.testing.assert_allclose(head[:, :2].sum(1), common[:, :2].sum(1), atol=1e-9)
        assert recalls(head, new)[2] > recalls(common, new)[2] - 0.1


def test_a_head_for_balanced_accuracy_finds_a_class_of_five_percent():
    rng = np.random.default_rng(0)
    centres = 0.22 * rng.normal(size=(2, WIDTH))
    train, new = drawn(rng, centres, [570, 30]), drawn(rng, centres, [1000, 1000])
    assert recalls(common_head(train, balanced=False), new)[1] < 0.1
    assert recalls(common_head(train, balanced=True), new).min() > 0.65


@pytest.mark.parametrize(("classes", "noise"), [(3, 4.0), (10, 2.5), (200, 1.5), (200, 0.3)])
def test_the_fitted_scale_makes_confidence_match_accuracy(classes, noise):
    rng = np.random.default_rng(0)
    centres, each = rng.normal(size=(classes, WIDTH)), max(3, 600 // classes)
    train, val, new = (drawn(rng, centres, [each] * classes, noise) for _ in range(3))
    head, pooled = common_head(train), Validation(images=len(val.labels))
    scale = personal.choose(
        None, personal.loss_table([head], val, True, pooled.images), pooled
    ).scale
    probabilities = softmax(scale * ridge.outputs(head, new.rows), 1)
    accuracy = np.mean(probabilities.argmax(1) == new.labels)
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.05)
    assert scale < personal.SCALES[-1]  # even without a single error


def test_a_site_with_few_validation_images_leans_on_the_pooled_scale():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(3, WIDTH))
    head, val = common_head(drawn(rng, centres, [200] * 3, 4)), drawn(rng, centres, [200] * 3, 4)
    right = np.flatnonzero(ridge.outputs(head, val.rows).argmax(1) == val.labels)[:3]
    lucky = personal.loss_table([head], Features(val.rows[right], val.labels[right]), False, 600)
    pooled = personal.loss_table([head], val, False, 600), Validation(images=600)
    expected = personal.choose(None, *pooled).scale
    assert personal.choose(lucky, None, Validation()).scale > 2 * expected
    assert personal.choose(lucky, *pooled).scale == pytest.approx(expected, rel=0.2)


def test_a_rare_class_asks_for_more_evidence_before_a_site_leaves_the_common_head():
    table = np.ones((3, 2, len(personal.SCALES))) * np.array([[10, 8], [10, 8], [0, 1]])[..., None]
    even, rare = (Validation.of(60, np.array(x), balanced=True) for x in ([210, 210], [399, 21]))
    assert (even.effective_images, rare.effective_images) == (60, pytest.approx(60 * 0.19))
    assert [personal.choose(table, None, each).head for each in (even, rare)] == [1, 0]


@pytest.mark.parametrize("classes", [None, (0, 2, 3)])
def test_the_coordinator_knows_what_a_sample_holds_and_larger_ones_hold_the_smaller(classes):
    labels = np.random.default_rng(0).permutation(np.repeat(range(5), [90, 40, 2, 17, 0]))
    shard, counts = Shard(np.arange(len(labels)), labels), np.bincount(labels, minlength=5)
    orders = set()
    for size in (3, 8, 32, 200):
        sample = Sample(train=size, val=0, classes=classes)
        ordered = sample.by_turns(shard, 7, np.random.default_rng(1))
        orders.add(ordered.rows.tobytes())
        taken = np.bincount(ordered.labels[:size], minlength=5)
        np.testing.assert_array_equal(sample.train_counts(counts, 7), taken)
        assert size < 8 or taken[2] == 2
    assert len(orders) == 1


def test_weights_restore_the_mix_that_a_sample_has_changed():
    in_sample, in_all = np.array([10, 10, 0]), np.array([90, 10, 5])
    assert fitting_weights(in_sample, in_all, False).tolist() == pytest.approx([1.8, 0.2, 0])
    assert fitting_weights(np.array([30, 10]), in_all[:2], True) * [30, 10] == pytest.approx(
        [20, 20]
    )


def test_two_samples_never_differ_by_a_few_images():
    for images in range(1, 200):
        sizes = sorted({sample_size(images, share) for share in np.linspace(0.01, 1.5, 40)})
        assert all(np.diff(sizes) >= 8)
