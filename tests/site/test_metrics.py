import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.calibration import calibration_curve
from sklearn.metrics import accuracy_score, confusion_matrix, recall_score, roc_auc_score

from fednas.site.metrics import FinalMetrics, Predictions, is_clearly_better


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(2, 5), st.integers(2, 40))
def test_scores_equal_scikit_learns(seed, classes, images):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(images, classes)).round(seed % 3)  # with ties
    labels = rng.integers(classes, size=images)
    present, predicted = np.unique(labels), logits.argmax(1)
    recalls = recall_score(labels, predicted, labels=present, average=None)
    metrics = FinalMetrics.of(Predictions(logits, labels), 1)
    assert metrics.accuracy == pytest.approx(accuracy_score(labels, predicted))
    assert metrics.balanced_accuracy == pytest.approx(recalls.mean())
    matrix = confusion_matrix(labels, predicted, labels=range(classes))
    assert metrics.confusion == tuple((*at, n) for at, n in np.ndenumerate(matrix) if n)
    assert metrics.fits(np.bincount(labels, minlength=classes), 1, exactly=True)
    if len(present) > 1:
        probabilities = torch.tensor(logits).softmax(1).numpy()
        areas = [roc_auc_score(labels == label, probabilities[:, label]) for label in present]
        assert metrics.auroc == pytest.approx(np.mean(areas), abs=1e-6)
    else:
        assert metrics.auroc is None


def test_the_calibration_error_follows_scikit_learns_curve():
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=500)
    logits = 2 * rng.standard_normal((500, 4)) + 2 * np.eye(4)[labels]
    surest = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True)).max(1)
    accuracy, confidence = calibration_curve(logits.argmax(1) == labels, surest, n_bins=10)
    counts = np.histogram(surest, 10, (0, 1))[0]
    expected = np.average(abs(accuracy - confidence), weights=counts[counts > 0])
    assert FinalMetrics.of(Predictions(logits, labels), 1).ece == pytest.approx(expected)


def test_the_calibration_error_by_chance_is_that_of_a_calibrated_model():
    rng, confidence = np.random.default_rng(0), np.repeat([0.55, 0.95], [40, 160])
    logits = np.log(np.c_[confidence, 1 - confidence])
    draws = [
        FinalMetrics.of(Predictions(logits, (rng.random(200) > confidence).astype(int)), 1)
        for _ in range(600)
    ]
    assert draws[0].ece_by_chance == pytest.approx(np.mean([x.ece for x in draws]), rel=0.07)


def test_no_figure_covers_fewer_images_than_the_minimum():
    labels = np.repeat([0, 1], [20, 4])
    predictions = Predictions(np.random.default_rng(0).normal(size=(24, 2)), labels)
    assert FinalMetrics.of(predictions, 25) is None
    cautious, full = FinalMetrics.of(predictions, 5), FinalMetrics.of(predictions, 4)
    assert ({cell[0] for cell in cautious.confusion}, cautious.auroc) == ({0}, None)
    assert ({cell[0] for cell in full.confusion}, full.auroc is None) == ({0, 1}, False)
    assert cautious.balanced_accuracy == full.balanced_accuracy


def test_an_output_that_is_not_finite_is_never_right():
    logits, labels = np.array([[np.nan, 0], [np.inf, 0], [1, 0]]), np.zeros(3, dtype=int)
    metrics = FinalMetrics.of(Predictions(logits, labels), 1)
    assert (metrics.accuracy, metrics.confusion) == (1 / 3, ((0, 0, 1), (0, 2, 2)))


def evidence(won, lost, both=0, balanced=False, rare=0):
    """`won` images only the one model gets right, of which `rare` are alone in their class."""
    labels = (np.arange(won + lost + both) < rare).astype(int)
    one = np.array([True] * won + [False] * lost + [True] * both)
    other = np.array([False] * won + [True] * lost + [True] * both)
    one, other = (np.eye(2)[np.where(right, labels, 1 - labels)] for right in (one, other))
    return is_clearly_better(Predictions(one, labels), Predictions(other, labels), balanced)


@pytest.mark.parametrize(
    ("won", "lost", "clear"),
    [(0, 0, False), (4, 0, False), (5, 0, True), (9, 8, False), (20, 10, False), (22, 10, True)],
)
def test_only_disagreements_beyond_chance_are_evidence(won, lost, clear):
    assert evidence(won, lost) == evidence(won, lost, both=500) == clear
    assert not evidence(lost, won)


def test_balanced_accuracy_weighs_a_rare_class_and_trusts_no_single_image():
    assert evidence(6, 12, both=200, balanced=True, rare=6)
    assert not evidence(6, 12, both=200, rare=6)
    assert not evidence(1, 0, both=200, balanced=True, rare=1)


@pytest.mark.parametrize("balanced", [False, True])
def test_equally_good_models_rarely_differ_clearly(balanced):
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 40, p=[0.7, 0.2, 0.1])
    pairs = rng.normal(size=(1000, 2, 40, 3)) + 0.5 * np.eye(3)[labels]
    models = ([Predictions(logits, labels) for logits in pair] for pair in pairs)
    assert np.mean([is_clearly_better(*pair, balanced) for pair in models]) < 0.04
