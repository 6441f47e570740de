import logging

import pytest
from safetensors.numpy import load_file

from fednas.errors import FedNASError
from fednas.federation.accounting import spent_epsilon
from tests.federation.test_accounting import exact_epsilon

PRIVATE = ("privacy=dp", "privacy.noise=2", "privacy.clip=0.05")
FEDAVG = ("baseline=fedavg", "privacy=dp", "privacy.clip=0.05")


def stored_names(run, pattern):
    return {name for path in run.folder.glob(pattern) for name in load_file(path)}


def test_search_and_retraining_share_one_budget_and_every_round_ever_run_counts(run):
    first = run(*PRIVATE, "rounds=1", "retrain.rounds=3").results
    assert first["epsilon"] == pytest.approx(exact_epsilon(2, 1 + 3, 1e-5), rel=0.01)
    assert (first["selected_round"], first["selected_by"]) == (3, "last")
    assert "privacy's noise alone gives about" in first["warnings"][-1]

    longer = run(*PRIVATE, "rounds=2", "retrain.rounds=3")
    assert longer.results["epsilon"] == pytest.approx(exact_epsilon(2, 2 + 3 + 3, 1e-5), rel=0.01)
    names = stored_names(longer, "checkpoint/*/shared-*")
    assert "architecture.alpha" in names
    assert not [name for name in names if "running" in name or "tracked" in name]


def test_a_target_is_met_and_cannot_be_overspent(run, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fednas"), "propagate", True)
    with caplog.at_level(logging.INFO, "fednas"):
        results = run("privacy=dp", "privacy.epsilon=8", "privacy.clip=0.05", "rounds=1").results
    assert 7.9 < results["epsilon"] <= 8
    assert exact_epsilon(results["noise_multiplier"], 3, 1e-5) <= 8
    assert "partition.csv" in caplog.text
    with pytest.raises(FedNASError, match="cannot be extended"):
        run("privacy=dp", "privacy.epsilon=8", "privacy.clip=0.05", "rounds=2")


def test_a_round_that_nobody_joins_is_a_round(run):
    sparse = "clients_per_round=1", "rounds=6", "eval_every=6", "privacy.repeatable=true"
    finished = run(*FEDAVG, "privacy.noise=1", *sparse)
    empty = [row for row in finished.metrics if row["clients"] == 0]
    assert empty
    assert all(row["bytes_up"] == 0 for row in empty)
    assert finished.results["status"] == "finished"
    assert finished.results["nominal_epsilon"] == spent_epsilon(1.0, 1 / 3, 6, 1e-5)


@pytest.mark.parametrize("privacy", [PRIVATE, ()])
def test_with_a_local_alpha_only_w_is_sent(run, privacy):
    settings = ("mode=personalized", "search=partial", "adapt_epochs=0", *privacy)
    local = run(*settings, "privacy.local_alpha=true")
    sent = run(*settings, out="sent")
    architecture = {"architecture.alpha", "architecture.beta"}
    assert stored_names(local, "sites/*/*/personal-*") == {f"kept:{x}" for x in architecture}
    assert (
        stored_names(local, "checkpoint/*/shared-*")
        == stored_names(sent, "checkpoint/*/shared-*") - architecture
    )
    saved = sent.results["bytes_up"] - local.results["bytes_up"]
    assert saved == pytest.approx(2 * 3 * (4 * (224 + 28) - 80), rel=0.02)  # less a reference
    assert local.results["genotype"] is None
    assert len({str(client["genotype"]) for client in local.results["clients"]}) == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["privacy=dp"], "privacy.noise=1, or a target"),
        ([*PRIVATE, "privacy.epsilon=3"], "either"),
        ([*PRIVATE, "privacy.delta=1"], "privacy.delta=1"),
        (["privacy=dp", "privacy.noise=0"], "privacy.noise=0"),
        ([*PRIVATE, "mode=transfer"], "reveal its genotype"),
        ([*PRIVATE, "mode=personalized", "baseline=local"], "sends nothing"),
        (["privacy.local_alpha=true"], "mode=personalized"),
        (["privacy.local_alpha=true", "baseline=fedavg"], "baseline=fednas"),
    ],
)
def test_nonsense_is_refused_before_any_work(run, tmp_path, overrides, message):
    with pytest.raises(FedNASError, match=message):
        run(*overrides)
    assert not (tmp_path / "run").exists()
