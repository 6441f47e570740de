import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics
from sklearn.calibration import calibration_curve

from fednas.errors import FedNASError
from fednas.evaluation.cases import Cases
from fednas.evaluation.measures import CLASS_MEASURES, compute_measures
from fednas.evaluation.operating_point import OperatingPoint, count_patients_needed, predict_classes


def assert_as_scikit_learn(measures, labels, probabilities, classes):
    predicted, present = probabilities.argmax(1), np.unique(labels)
    recalls = metrics.recall_score(labels, predicted, labels=present, average=None)
    assert measures["accuracy"][0] == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert measures["balanced_accuracy"][0] == pytest.approx(recalls.mean())
    for label, name in enumerate(classes):
        own, truth, called = measures["classes"][name], labels == label, predicted == label
        expected = dict.fromkeys(CLASS_MEASURES, np.nan)
        if truth.any():
            scores = metrics.precision_recall_fscore_support(
                truth, called, labels=[False, True], zero_division=np.nan
            )
            (expected["npv"], expected["ppv"]), recall = scores[:2]
            expected["specificity"], expected["sensitivity"] = recall
            expected["auroc"] = metrics.roc_auc_score(truth, probabilities[:, label])
        found = {key: own[key][0] if own[key] else np.nan for key in CLASS_MEASURES}
        assert found == pytest.approx(expected, nan_ok=True)
        assert all(0 <= x[1] <= x[0] <= x[2] <= 1 for x in map(own.get, CLASS_MEASURES) if x)


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.integers(2, 4), st.integers(2, 40))
def test_measures_equal_scikit_learns_by_image_and_by_patient(seed, count, images):
    rng, classes = np.random.default_rng(seed), tuple("abcd"[:count])
    labels = np.r_[0, 1, rng.integers(count, size=images - 2)]
    probabilities = softmax(rng.normal(size=(images, count)).round(seed % 3), 1)  # with ties
    groups = np.array([f"p{x}" for x in rng.integers(images, size=images)], object)
    found = compute_measures(Cases(classes, groups, groups, labels, probabilities))
    assert_as_scikit_learn(found, labels, probabilities, classes)
    assert (found["images"], found["patients"]) == (images, len(set(groups)))

    if seed % 3 == 2:  # or ties would depend on the order of a sum
        pairs = sorted(set(zip(groups, labels, strict=True)))
        means = [probabilities[(groups == a) & (labels == b)].mean(0) for a, b in pairs]
        by_patient = np.array([label for _, label in pairs]), np.array(means)
        assert_as_scikit_learn(found["by_patient"], *by_patient, classes)


def test_the_calibration_error_follows_scikit_learns_curve_whatever_the_threshold():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=500)
    probabilities = softmax(2 * rng.standard_normal((500, 3)) + 2 * np.eye(3)[labels], 1)
    hits, confidence = probabilities.argmax(1) == labels, probabilities.max(1)
    counts = np.histogram(confidence, 10, (0, 1))[0]
    gaps = np.abs(np.subtract(*calibration_curve(hits, confidence, n_bins=10)))
    point = OperatingPoint(
        positive="a", threshold=0.01, measure="sensitivity", target=0.9, patients=9
    )
    nobody = np.full(500, "", object)
    found = compute_measures(
        Cases(tuple("abc"), nobody, nobody, labels, probabilities, None, point)
    )
    assert found["ece"][0] == pytest.approx(np.average(gaps, weights=counts[counts > 0]))
    assert found["classes"]["a"]["sensitivity"][0] == np.mean(probabilities[labels == 0, 0] >= 0.01)


def test_one_class_alone_gets_a_sensitivity_and_nothing_that_needs_others():
    nobody, probabilities = np.full(3, "", object), np.array([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7]])
    found = compute_measures(Cases(("a", "b"), nobody, nobody, np.zeros(3, int), probabilities))
    assert [key for key in CLASS_MEASURES if found["classes"]["a"][key]] == ["sensitivity"]


@pytest.mark.parametrize("measure", ["sensitivity", "specificity"])
@pytest.mark.parametrize(("count", "images"), [(9, 1), (40, 1), (30, 5)])
def test_a_threshold_reaches_its_target_on_new_patients(measure, count, images):
    """Scores are uniform for the patients that count, so a threshold tells its own true rate."""
    rng, reached = np.random.default_rng(0), []
    for _ in range(400):
        patients = np.repeat(np.arange(2 * count), rng.geometric(1 / images, 2 * count))
        scores = rng.random(2 * count)[patients]
        point = OperatingPoint.choose("a", measure, 0.9, scores, patients < count, patients)
        reached.append(1 - point.threshold if measure == "sensitivity" else point.threshold)
    assert 0.895 < np.mean(reached) < 0.935


def test_a_threshold_lies_between_classes_that_are_apart_and_survives_certain_scores():
    has_class, patients = np.arange(38) < 19, np.arange(38)
    for measure in ("sensitivity", "specificity"):
        scores = np.where(has_class, 0.9, 0.3)
        point = OperatingPoint.choose("a", measure, 0.95, scores, has_class, patients)
        assert point.threshold == pytest.approx(0.6)
        point = OperatingPoint.choose("a", measure, 0.95, np.ones(38), has_class, patients)
        assert predict_classes(np.array([[1.0, 0]]), ("a", "b"), point) == (
            measure == "specificity"
        )


def test_too_few_patients_are_refused_with_the_number_needed():
    assert [count_patients_needed(x) for x in (0.1, 0.8, 0.9, 0.95, 0.99)] == [1, 4, 9, 19, 99]
    scores, patients = np.linspace(0, 1, 100), np.arange(100) // 10
    with pytest.raises(
        FedNASError, match=r"needs 19 validation patients with 'a', .* 4\. .*0\.8 at"
    ):
        OperatingPoint.choose("a", "sensitivity", 0.95, scores, patients < 4, patients)
