"""All methods behind one loop, on the same clients."""

from statistics import fmean

import pytest

from fednas.spaces import genotype_text
from tests import methods

METHODS = {name: each for name, each in methods.METHODS.items() if "mode=personalized" in each}
METHODS["frozen alpha"] = (*methods.SEARCH, "alpha_lr=0")
METHODS["hessian-free"] = (*METHODS["perfedavg"], "baseline.hessian_free=true")
del METHODS["sampled search"], METHODS["partial search"], METHODS["local alpha"]


@pytest.mark.parametrize("method", METHODS)
def test_every_method_scores_each_client_and_scoring_alters_nothing(finished, method):
    often, seldom = finished(*METHODS[method]), finished(*METHODS[method], "eval_every=9")
    reference = finished(*METHODS["local"])
    results, clients = often.results, often.results["clients"]

    assert results["status"] == "finished"
    assert results["state_sha256"] == seldom.results["state_sha256"]
    assert results["splits_sha256"] == reference.results["splits_sha256"]
    assert results["test_accuracy"] == pytest.approx(fmean(c["test_accuracy"] for c in clients))
    assert all(0 <= client["val_balanced_accuracy"] <= 1 for client in clients)
    assert ("adaptation_gain" in results) == (method != "local")
    if method == "personalized fednas":
        assert len({genotype_text.from_json(client) for client in clients}) > 1


@pytest.mark.parametrize("method", ["fedavg", "ditto", "perfedavg", "maml", "local"])
def test_every_baseline_learns_digits(run, method):
    sizes = ("dataset.limit=450", "rounds=7", "local_epochs=2", "eval_every=7", "batch_size=32")
    sizes += (f"model._target_={methods.__name__}.linear",)
    results = run("mode=personalized", f"baseline={method}", *sizes).results
    assert results["test_accuracy"] > 0.7 > results["majority_accuracy"]


@pytest.mark.parametrize("method", ["personalized fednas", "maml", "adapted random"])
def test_refreshed_norms_change_the_scores_and_no_weight(finished, method):
    settings = *METHODS[method], "eval_every=9"
    fresh, stale = finished(*settings).results, finished(*settings, "refresh_norms=false").results
    assert fresh["state_sha256"] == stale["state_sha256"]
    assert fresh["unadapted_test_accuracy"] == stale["unadapted_test_accuracy"]
    assert fresh["auroc"] != stale["auroc"]
