"""What a run records for its report: compute by round, and each site's errors."""

import numpy as np
import pytest

from fednas.learners.supervised import Learner
from tests.runs import FEDAVG, SMALL_SEARCH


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
