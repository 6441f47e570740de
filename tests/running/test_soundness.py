import shutil

import pytest
from torch import nn

import fednas
from fednas.errors import FedNASError
from fednas.models.size import count_macs
from fednas.models.spec import NetworkSpec
from fednas.searches.darts.stage import SupernetSearch
from fednas.spaces import genotype_text
from fednas.spaces.genotype import PUBLISHED
from fednas.store.checkpoint import Checkpoints
from tests.methods import METHODS
from tests.runs import FEDAVG, SMALL_SEARCH, rounds_trained, tasks_performed
from tests.test_releases import FIXTURES, FOLDERS

SEARCH = (*SMALL_SEARCH, "rounds=1", "retrain.rounds=1")
PRIVATE = ("privacy=dp", "privacy.noise=2", "privacy.clip=0.05")


@pytest.fixture
def search(finished):
    return finished(*METHODS["personalized fednas"])


def test_a_normal_cell_that_was_never_searched_is_marked_and_never_trained(run, search, tmp_path):
    assert search.results["unsearched_cells"] == ["normal"]
    retrained = run(*SEARCH, "mode=retrain", f"genotype={search.folder}", out="retrained").folder
    copy = shutil.copy(retrained / "genotype.json", tmp_path / "cells.json")
    released = f"genotype={FIXTURES / FOLDERS['finished']}", "partition=iid", "partition.clients=2"
    given = [f"genotype={search.folder}"], [f"genotype={copy}"], released
    for choice in (["model.cells=2"], *(["mode=retrain", *each] for each in given)):
        with pytest.raises(FedNASError, match="has only reduction cells"):
            run(*SEARCH, "retrain.cells=3", *choice)


def test_a_sampled_search_reports_the_cost_of_each_clients_own_alpha(finished):
    stored = finished(*METHODS["sampled search"])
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
    monkeypatch.setattr(SupernetSearch, "genotype", lambda *_: other)
    again = run(*SEARCH)
    assert fednas.load_model(again).card.network.genotype == genotype_text.to_json(other)
    assert (again.folder / "checkpoint/replaced/retrain-after-1-1/final.json").exists()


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
