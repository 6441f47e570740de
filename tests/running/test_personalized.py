"""All methods behind one loop, on the same clients."""

from statistics import fmean

import pytest

from fednas.spaces import genotype_text

METHODS = {
    "fednas": ("baseline=fednas",),
    "frozen alpha": ("baseline=fednas", "alpha_lr=0"),
    "fedavg": ("baseline=fedavg",),
    "ditto": ("baseline=ditto",),
    "perfedavg": ("baseline=perfedavg",),
    "hessian-free": ("baseline=perfedavg", "baseline.hessian_free=true"),
    "maml": ("baseline=maml",),
    "maml, derived": ("baseline=maml", "model=derived", "genotype=FedNAS_V1"),
    "local": ("baseline=local",),
    "random": ("baseline=random",),
}


@pytest.mark.parametrize("method", METHODS)
def test_every_method_scores_each_client_and_scoring_alters_nothing(run, method):
    settings = ("mode=personalized", "clients_per_round=2", *METHODS[method])
    often, seldom = run(*settings, "eval_every=1"), run(*settings, "eval_every=9", out="seldom")
    reference = run("mode=personalized", "baseline=local", "rounds=1", out="reference")
    results, clients = often.results, often.results["clients"]

    assert results["status"] == "finished"
    assert results["state_sha256"] == seldom.results["state_sha256"]
    assert results["splits_sha256"] == reference.results["splits_sha256"]
    assert results["test_accuracy"] == pytest.approx(fmean(c["test_accuracy"] for c in clients))
    assert all(0 <= client["val_balanced_accuracy"] <= 1 for client in clients)
    assert ("adaptation_gain" in results) == (method != "local")
    if method == "fednas":
        assert len({genotype_text.from_json(client) for client in clients}) > 1


@pytest.mark.parametrize("method", ["fedavg", "ditto", "perfedavg", "maml", "local"])
def test_every_baseline_learns_digits(run, method):
    sizes = ("dataset.limit=450", "rounds=7", "local_epochs=2", "eval_every=7")
    results = run("mode=personalized", f"baseline={method}", *sizes).results
    assert results["test_accuracy"] > 0.7 > results["majority_accuracy"]


@pytest.mark.parametrize("method", ["fednas", "maml, derived", "random"])
def test_refreshed_norms_change_the_scores_and_no_weight(run, method):
    settings = ("mode=personalized", *METHODS[method])
    fresh, stale = run(*settings).results, run(*settings, "refresh_norms=false", out="off").results
    assert fresh["state_sha256"] == stale["state_sha256"]
    assert fresh["unadapted_test_accuracy"] == stale["unadapted_test_accuracy"]
    assert fresh["auroc"] != stale["auroc"]
