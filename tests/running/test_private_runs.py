import json
import logging
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from fednas.errors import FedNASError
from fednas.federation.accounting import spent_epsilon
from fednas.store.checkpoint import Checkpoints
from tests.federation.test_accounting import exact_epsilon
from tests.runs import SMALL_SEARCH, Crash, tasks_performed

PRIVATE = ("privacy=dp", "privacy.noise=2", "privacy.clip=0.05", *SMALL_SEARCH)
FEDAVG = ("baseline=fedavg", "privacy=dp", "privacy.clip=0.05", "dataset.limit=60")
REPEATABLE = (*FEDAVG, "privacy.noise=2", "privacy.repeatable=true")
TARGET = (*FEDAVG, "privacy.epsilon=8", "rounds=3")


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
    target = *SMALL_SEARCH, "privacy=dp", "privacy.epsilon=8", "privacy.clip=0.05"
    with caplog.at_level(logging.INFO, "fednas"):
        results = run(*target, "rounds=1").results
    assert 7.9 < results["epsilon"] <= 8
    assert exact_epsilon(results["noise_multiplier"], 3, 1e-5) <= 8
    assert "partition.csv" in caplog.text
    with pytest.raises(FedNASError, match="cannot be extended"):
        run(*target, "rounds=2")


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
    settings += (*SMALL_SEARCH, "alpha_lr=1")
    local = run(*settings, "privacy.local_alpha=true")
    sent = run(*settings, out="sent")
    architecture = {"architecture.alpha", "architecture.beta"}
    assert stored_names(local, "sites/*/*/personal-*") == {f"kept:{x}" for x in architecture}
    assert (
        stored_names(local, "checkpoint/*/shared-*")
        == stored_names(sent, "checkpoint/*/shared-*") - architecture
    )
    saved = sent.results["bytes_up"] - local.results["bytes_up"]
    assert saved == pytest.approx(2 * 3 * (4 * (84 + 28) - 80), rel=0.05)  # less a reference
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


def final_weights(stored):
    return Checkpoints(stored.folder / "checkpoint/train").load_final().latest.shared.flat.double()


def test_the_seed_gives_the_noise_only_if_asked_and_then_no_epsilon_is_claimed(run, finished):
    one, two = (run(*FEDAVG, "privacy.noise=2", out=name) for name in "ab")
    assert not torch.equal(final_weights(one), final_weights(two))
    assert "noise_key" not in json.loads((one.folder / "run.json").read_bytes())
    nominal = finished(*REPEATABLE).results
    assert (nominal["epsilon"], nominal["nominal_epsilon"]) == (None, one.results["epsilon"])


def test_two_repeatable_noise_levels_do_not_cancel(run):
    levels = "privacy.noise=2", "privacy.noise=4", "privacy.noise=0.001"
    two, four, none = (final_weights(run(*REPEATABLE, x, "rounds=1", out=x)) for x in levels)
    # With one draw for both, this would be the exact update. Independent draws leave √32 · S / K.
    assert (2 * two - four - none).std() == pytest.approx(32**0.5 * 0.05 / 3, rel=0.05)


def test_a_run_keeps_its_noise_when_extended_and_when_it_began_without_a_key(run, finished):
    whole = final_weights(finished(*REPEATABLE))
    for name in ("keyed", "unkeyed"):
        record = run(*REPEATABLE, "rounds=1", out=name).folder / "run.json"
    fields = json.loads(record.read_bytes())
    del fields["noise_key"]
    record.write_text(json.dumps(fields))
    assert torch.equal(final_weights(run(*REPEATABLE, out="keyed")), whole)
    assert not torch.equal(final_weights(run(*REPEATABLE, out="unkeyed")), whole)
    assert json.loads(record.read_bytes()) == fields


@pytest.mark.parametrize("ledger_kept", [True, False])
def test_epsilon_does_not_fall_with_a_deleted_checkpoint(run, copied, ledger_kept):
    folder = copied(*PRIVATE, "rounds=1", "retrain.rounds=3").folder
    shutil.rmtree(folder / "checkpoint/retrain-after-1")
    if not ledger_kept:  # as the first release stored it
        (folder / "private-rounds.json").unlink()
    assert run(*PRIVATE, "retrain.rounds=3").results["private_rounds"] == 2 + 3 + 3


def lose_last_round(stored):
    (stored.folder / "results.json").unlink()
    next(stored.folder.glob(f"checkpoint/train/shared-{stored.config['rounds']}-*")).unlink()


@pytest.mark.parametrize(("repeatable", "rounds"), [("false", 3), ("true", 2)])
def test_epsilon_counts_a_round_whose_noise_was_drawn_again(run, copied, repeatable, rounds):
    choice = *REPEATABLE, f"privacy.repeatable={repeatable}"
    lose_last_round(copied(*choice))
    results = run(*choice).results
    assert results["private_rounds"] == rounds
    assert (results["epsilon"] or results["nominal_epsilon"]) == spent_epsilon(2, 1, rounds, 1e-5)


def test_no_crash_makes_a_run_overspend_its_target_and_no_lost_round_either(run, monkeypatch):
    save, saves = Checkpoints.save, []

    def save_then_crash(checkpoints, state):
        save(checkpoints, state)
        saves.append(state.round)
        raise Crash

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", save_then_crash)
        for _ in range(6):
            with pytest.raises(Crash):
                run(*TARGET)
    stored = run(*TARGET)
    assert saves == [1, 1, 2, 2, 3, 3]  # before its scoring, and after
    assert stored.results["private_rounds"] == 3
    assert 7.9 < stored.results["epsilon"] <= 8
    lose_last_round(stored)
    with pytest.raises(FedNASError, match="would overspend"), tasks_performed(crash_at=0):
        run(*TARGET)


def test_epsilon_does_not_claim_a_given_genotype(run):
    results = run(*PRIVATE, "mode=retrain", "genotype=DARTS_V2").results
    assert "the given genotype" in results["not_covered_by_epsilon"]


def test_no_scale_is_measured_on_private_images(run, tmp_path):
    images = np.random.default_rng(0).integers(-900, 900, (60, 8, 8), dtype=np.int16)
    np.savez(tmp_path / "scans.npz", images=images, labels=np.arange(60) % 2)
    given = "dataset=npz", f"dataset.root={tmp_path / 'scans.npz'}", "dataset.image_size=8"
    given += "partition=iid", "baseline=fedavg", "privacy=dp", "privacy.noise=1", "rounds=1"
    with pytest.raises(FedNASError, match=r"dataset\.window"):
        run(*given)
    card = run(*given, "dataset.window=[-1000,1000]").results["global_model"]["card"]
    assert card["preprocessing"]["scale"] is None
