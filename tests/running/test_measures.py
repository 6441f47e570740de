"""What a run records for its report: compute by round, and each site's errors."""

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics
from sklearn.calibration import calibration_curve

from fednas.learners.supervised import Learner
from fednas.report.sites import calibration_error
from fednas.site.tally import Tally
from tests.runs import FEDAVG, SMALL_SEARCH


def test_confusion_and_calibration_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=500)
    logits = 2 * rng.standard_normal((500, 4)) + 2 * np.eye(4)[labels]
    errors = Tally.of(logits, labels, in_full=True).errors()
    matrix = sklearn_metrics.confusion_matrix(labels, logits.argmax(1))
    assert errors["confusion"] == [[*at, n] for at, n in np.ndenumerate(matrix) if n]

    surest = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True)).max(1)
    accuracy, confidence = calibration_curve(logits.argmax(1) == labels, surest, n_bins=10)
    counts, *found = np.transpose(errors["calibration"])
    np.testing.assert_allclose(found, [confidence, accuracy])
    assert counts.sum() == 500
    assert calibration_error([[30, 0.9, 0.8], [10, 0.5, 0.7]]) == pytest.approx(0.125)


def test_an_output_that_is_no_number_is_confused_with_no_class():
    tally = Tally.of(np.array([[np.nan, 0.0], [1.0, 0.0]]), np.array([0, 0]), in_full=True)
    assert tally.errors()["confusion"] == [[0, 0, 1], [0, 2, 1]]


@pytest.mark.parametrize("mode", ["global", "personalized"])
def test_the_sites_add_up_to_the_run_and_unseen_ones_stay_apart(run, mode):
    results = run("baseline=fedavg", f"mode={mode}", "unseen_clients=0.3").results

    def right_and_all(*sites):
        pairs = [pair for site in sites for pair in site["confusion"]]
        return sum(n for true, named, n in pairs if true == named), sum(n for *_, n in pairs)

    sites = results["sites"]
    assert [site["unseen"] for site in sites] == ["unseen" in each for each in results["clients"]]
    assert right_and_all(*(s for s in sites if not s["unseen"])) == right_and_all(results)
    for site in sites:
        assert site["test_accuracy"] == pytest.approx(np.divide(*right_and_all(site)))
        assert site["unseen"] is False or site["test_accuracy"] == results["unseen_test_accuracy"]


@pytest.mark.parametrize(
    ("overrides", "passes"),
    [
        (FEDAVG, 1),
        ((*FEDAVG, "baseline=ditto"), 2),
        ((*SMALL_SEARCH, "search.halves=false"), 3),
        ((*SMALL_SEARCH, "search.halves=false", "search.simultaneous=true"), 2),
    ],
)
def test_a_rounds_compute_is_three_forward_passes_for_each_pass_of_training(run, overrides, passes):
    ended = run(*overrides, "mode=personalized", "partition=iid", "eval_every=2")
    first, scored = (each["macs"] for each in ended.times.values())
    images = sum(client["train"] for client in ended.results["clients"])
    assert first == 3 * passes * images * ended.results["macs"] < scored


def test_adapt_lr_is_the_rate_of_adaptation_alone(run, monkeypatch):
    rates, step = set(), Learner.step

    def watched(learner, loss):
        rates.add((learner.adapting, learner.sgd.param_groups[0]["lr"]))
        step(learner, loss)

    monkeypatch.setattr(Learner, "step", watched)
    run(*FEDAVG, "mode=personalized", "lr=0.03", "adapt_lr=0.2")
    assert rates == {(False, 0.03), (True, 0.2)}


def test_a_learner_may_call_its_network_by_keyword(run, monkeypatch):
    def objective(learner, batch):
        return learner.loss(learner.network(input=batch.images), batch.labels)

    monkeypatch.setattr(Learner, "objective", objective)
    assert run(*FEDAVG).results["status"] == "finished"
