import json
import shutil

import pytest
import torch
from fednas.planning.clients import load_federation
from torch import nn

import fednas
from fednas.errors import FedNASError
from fednas.models.size import count_macs
from fednas.models.spec import NetworkSpec
from fednas.running import experiment
from fednas.spaces import genotype_text
from fednas.spaces.genotype import PUBLISHED
from fednas.store.checkpoint import Checkpoints
from tests import support
from tests.runs import FEDAVG, SMALL_SEARCH, rounds_trained, tasks_performed

SEARCH = (*SMALL_SEARCH, "rounds=1", "retrain.rounds=1")
PRIVATE = ("privacy=dp", "privacy.noise=2", "privacy.clip=0.05")


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    return support.run(tmp_path_factory.mktemp("search"), *SEARCH, "mode=personalized")


def images(overrides, *splits):
    federation = load_federation(support.settings(*overrides))
    shards = (getattr(client, split) for client in federation.clients for split in splits)
    return {federation.images.pixels.open()[row].tobytes() for each in shards for row in each.rows}


@pytest.mark.parametrize(
    ("given", "change"),
    [
        ("", ["mode=retrain", "seed=1"]),
        ("genotype.json", ["mode=transfer", "seed=1"]),
        ("results.json", ["mode=retrain", "partition=iid"]),
        ("", ["mode=retrain", "dataset.limit=90"]),
        ("", ["mode=retrain", "dataset.image_size=12", "seed=2"]),
    ],
)
def test_a_search_that_met_the_test_images_is_found_out(run, search, given, change):
    ours = *SEARCH, *(each for each in change if "image_size" not in each), "mode=personalized"
    tests = images(ours, "test")
    met = len(images((*SEARCH, "mode=personalized"), "train", "val") & tests)
    says, choice = f"test images: {met} of {len(tests)}.", f"genotype={search.folder / given}"
    if any(each.startswith("dataset.") for each in change):
        assert says in run(*SEARCH, *change, choice).results["warnings"][0]
    else:
        with pytest.raises(FedNASError, match=says):
            run(*SEARCH, *change, choice)


def test_only_an_overlap_is_refused(run, search, tmp_path):
    again = run(*SEARCH, "mode=retrain", f"genotype={search.folder}", out="again")
    with pytest.raises(FedNASError, match=f"{search.folder} split these images"):
        run(*SEARCH, "mode=retrain", f"genotype={again.folder}", "seed=1")
    # Other splits, whose test images are some of the search's own; and a genotype from no search.
    run(*SEARCH, "mode=retrain", f"genotype={search.folder}", "test_share=0.1", out="fewer")
    drawn = run(*SEARCH, "baseline=random", out="drawn")
    run(*SEARCH, "mode=retrain", f"genotype={drawn.folder}", "seed=1")


def test_a_stored_run_with_a_leak_opens_and_warns(run, search, monkeypatch, warnings):
    leaking = *SEARCH, "mode=retrain", f"genotype={search.folder}", "seed=1"
    with monkeypatch.context() as patch:
        patch.setattr(experiment, "require_sound", lambda *_: None)
        run(*leaking)
    warnings.clear()
    assert "test images" in run(*leaking, "retrain.rounds=2").results["warnings"][0]
    assert "test images" in warnings[0]


def test_a_normal_cell_that_was_never_searched_is_marked_and_never_trained(run, search):
    assert search.results["unsearched_cells"] == ["normal"]
    for choice in (["model.cells=2"], ["mode=retrain", f"genotype={search.folder}"]):
        with pytest.raises(FedNASError, match="has only reduction cells"):
            run(*SEARCH, "retrain.cells=3", *choice)


def test_a_sampled_search_reports_the_cost_of_each_clients_own_alpha(run):
    stored = run(*SEARCH, "mode=personalized", "search=sampled", "alpha_lr=1")
    models = (fednas.load_model(stored, client).network for client in "012")
    costs = [count_macs(each, NetworkSpec(1, (8, 8), 10)) for each in models]
    assert [client["macs"] for client in stored.results["clients"]] == costs
    assert len(set(costs)) > 1
    assert stored.results["macs"] == round(sum(costs) / 3)


@pytest.mark.parametrize("marked", [True, False])
def test_a_redone_search_never_continues_another_genotypes_retraining(run, monkeypatch, marked):
    with monkeypatch.context() as patch:
        if not marked:  # as the first release stored it
            patch.setattr(Checkpoints, "claim", lambda *_, **__: False)
        first = run(*SEARCH)
    shutil.rmtree(first.folder / "checkpoint/search")
    (first.folder / "results.json").unlink()
    other = PUBLISHED["DARTS_V2"]
    for module in ("planning.plan", "running.conclusions"):
        monkeypatch.setattr(f"fednas.{module}.searched_genotype", lambda *_: other)
    again = run(*SEARCH)
    assert fednas.load_model(again).card.network.genotype == genotype_text.to_json(other)
    assert (again.folder / "checkpoint/replaced/retrain-after-1-1/final.json").exists()


def final_weights(stored):
    return Checkpoints(stored.folder / "checkpoint/train").load_final().latest.shared.flat.double()


def test_two_noise_levels_do_not_cancel(run):
    levels = "privacy.noise=2", "privacy.noise=4", "privacy.noise=0.001"
    two, four, none = (
        final_weights(run(*FEDAVG, *PRIVATE, each, "rounds=1", out=each)) for each in levels
    )
    # With one draw for both, this would be the exact update. Independent draws leave √32 · S / K.
    assert (2 * two - four - none).std() == pytest.approx(32**0.5 * 0.05 / 3, rel=0.05)


def test_a_private_run_keeps_its_noise_when_extended_and_when_it_began_without_a_key(run):
    choice = *FEDAVG, *PRIVATE
    whole = run(*choice, out="whole")
    for name in ("keyed", "unkeyed"):
        record = run(*choice, "rounds=1", out=name).folder / "run.json"
    fields = json.loads(record.read_bytes())
    del fields["noise_key"]
    record.write_text(json.dumps(fields))
    assert torch.equal(final_weights(run(*choice, out="keyed")), final_weights(whole))
    assert not torch.equal(final_weights(run(*choice, out="unkeyed")), final_weights(whole))
    assert json.loads(record.read_bytes()) == fields


@pytest.mark.parametrize("ledger_kept", [True, False])
def test_epsilon_does_not_fall_with_a_deleted_checkpoint(run, ledger_kept):
    folder = run(*SEARCH, *PRIVATE, "retrain.rounds=2").folder
    shutil.rmtree(folder / "checkpoint/retrain-after-1")
    if not ledger_kept:  # as the first release stored it
        (folder / "private-rounds.json").unlink()
    assert run(*SEARCH, *PRIVATE, "retrain.rounds=2", "rounds=2").results["private_rounds"] == 6


def test_epsilon_does_not_claim_a_given_genotype(run, search):
    results = run(*SEARCH, *PRIVATE, "mode=retrain", f"genotype={search.folder}").results
    assert "the given genotype" in results["not_covered_by_epsilon"]


def with_batch_norm(spec):
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, spec.classes))


def test_noise_never_reaches_a_users_own_batch_norm(run):
    choice = *FEDAVG, *PRIVATE, f"model._target_={__name__}.with_batch_norm"
    with (
        tasks_performed() as tasks,
        pytest.raises(FedNASError, match=r"1\.running_var.*keep_local"),
    ):
        run(*choice)
    assert not rounds_trained(tasks)
    assert run(*choice, "mode=personalized", "keep_local=[norms]").results["status"] == "finished"
