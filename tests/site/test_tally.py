import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, recall_score, roc_auc_score
from torchmetrics.functional.classification import multiclass_auroc

from fednas.site import tally
from fednas.site.tally import Tally, clearly_better


def counts_of(logits, labels):
    classes, arrays = logits.shape[1], tally.histograms(logits, labels)
    tally.require_histograms(arrays, np.bincount(labels, minlength=classes))
    tally.add_histograms(counts := np.zeros(tally.histogram_shape(classes)), arrays)
    return counts


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(2, 5), st.integers(2, 40))
def test_scores_equal_scikit_learns(seed, classes, images):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(images, classes)).round(seed % 3)  # with ties
    labels = rng.integers(classes, size=images)
    present, named = np.unique(labels), logits.argmax(1)
    recalls = recall_score(labels, named, labels=present, average=None)
    found = Tally.of(logits, labels, in_full=True)
    assert list(found.accuracies("val").values()) == pytest.approx(
        [accuracy_score(labels, named), recalls.mean()]
    )
    assert found.recalls() == pytest.approx(dict(zip(present, recalls, strict=True)))
    assert found.fits(np.bincount(labels, minlength=classes))
    if len(present) > 1:
        chances = torch.tensor(logits).softmax(1).numpy()
        areas = [roc_auc_score(labels == label, chances[:, label]) for label in present]
        assert found.auroc == pytest.approx(np.mean(areas), abs=1e-6)


@pytest.mark.parametrize("classes", [2, 10, 200])
@pytest.mark.parametrize(("signal", "scale"), [(0, 1), (1, 0.02), (1, 1), (3, 1), (2, 5)])
def test_the_auroc_of_sites_histograms_is_the_exact_one_of_all_images(classes, signal, scale):
    rng = np.random.default_rng(classes)
    labels = rng.permutation(np.arange(600) % classes)
    logits = scale * (rng.normal(size=(600, classes)) + signal * np.eye(classes)[labels])
    sites = np.split(np.argsort(labels), [1, 50, 400])
    found = tally.auroc(sum(counts_of(logits[each], labels[each]) for each in sites))
    exact = multiclass_auroc(torch.tensor(logits), torch.tensor(labels), classes)
    assert found == pytest.approx(exact.item(), abs=0.002)


def test_sums_add_up_and_tell_no_order_of_images():
    rng = np.random.default_rng(0)
    logits, labels = 3 * rng.normal(size=(50, 4)), rng.integers(4, size=50)
    whole, parts = Tally.of(logits, labels, in_full=True), np.split(rng.permutation(50), [7, 8])
    total = Tally.total([Tally.of(logits[each], labels[each], in_full=True) for each in parts])
    assert total.confusion == whole.confusion
    np.testing.assert_allclose(total.confidence, whole.confidence)
    order = np.concatenate(parts)
    shuffled = tally.histograms(logits[order], labels[order])
    np.testing.assert_equal(shuffled, tally.histograms(logits, labels))


def test_one_class_has_no_auroc():
    logits, labels = np.eye(2), np.array([1, 1])
    found = Tally.of(logits, labels, in_full=True)
    assert (found.recalls(), found.auroc) == ({1: 0.5}, None)
    assert tally.auroc(counts_of(logits, labels)) is None


def test_an_output_that_is_not_finite_is_never_right():
    logits, labels = np.array([[np.nan, 0], [np.inf, 0], [1, 0]]), np.zeros(3, dtype=int)
    found = Tally.of(logits, labels, in_full=True)
    assert (found.accuracy(), found.fits(np.array([3, 0]))) == (1 / 3, True)
    assert counts_of(logits, labels).sum() == 6


def evidence(won, lost, both=0, balanced=False, rare=0):
    """`won` images only the one model gets right, of which `rare` are alone in their class."""
    labels = (np.arange(won + lost + both) < rare).astype(int)
    one = np.array([True] * won + [False] * lost + [True] * both)
    other = np.array([False] * won + [True] * lost + [True] * both)
    one, other = (np.eye(2)[np.where(right, labels, 1 - labels)] for right in (one, other))
    return clearly_better(one, other, labels, balanced)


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
    assert np.mean([clearly_better(*pair, labels, balanced) for pair in pairs]) < 0.04
