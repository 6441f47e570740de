import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import fednas
from fednas.check.cases import SMALL
from fednas.errors import FedNASError
from fednas.learners import sharing
from fednas.models import baselines
from tests.check.jobs import BY_NAME, started
from tests.federation.bench import crossings, vector
from tests.runs import FEDAVG, SMALL_SEARCH


def test_the_rules_name_the_right_tensors():
    resnet = baselines.resnet18(SMALL)
    with_two_heads = BY_NAME["fedavg, derived"].blueprint(0).new_network()
    assert sharing.head(resnet) == ["fc.weight", "fc.bias"]
    assert sharing.head(with_two_heads) == ["head.weight", "head.bias"]
    assert len(sharing.norms(resnet)) == 20 * 5  # ResNet-18 has 20 norms
    assert sharing.match_tensors(resnet, "layer4.*.conv2.*") == [
        f"layer4.{n}.conv2.weight" for n in "01"
    ]


@pytest.mark.parametrize("name", ["fedavg, derived", "ditto, derived"])
def test_kept_tensors_go_on_from_where_their_client_left_them(tmp_path, name):
    """A lone client must then train just as if everything travelled."""
    usual = replace(BY_NAME[name], network=BY_NAME[name].network | {"cells": 1}, for_training={})
    ends = []
    for case in (usual, replace(usual, options={"keep_local": ("norms", "head")})):
        (worker, task), arrays = started(case, tmp_path), {}
        for round in (1, 2):
            update, arrays = worker.answer(task, arrays)
            task = task.model_copy(update={"round": round + 1, "personal": update.personal})
        job = worker.prepare_job(task, arrays)
        ends.append(SimpleNamespace(shared=job.received, personal=job.kept))
    whole, split = ends
    assert {name.rpartition(".")[2] for name in split.shared} == {"weight"}
    assert {each.dim() for each in split.shared.values()} == {4}  # convolutions alone
    kept = {name: each for name, each in split.personal.items() if name.startswith(sharing.KEPT)}
    joined = {**split.shared, **{name.removeprefix(sharing.KEPT): kept[name] for name in kept}}
    torch.testing.assert_close(joined, dict(whole.shared), rtol=0, atol=0)
    own = {name: split.personal[name] for name in split.personal.keys() - kept}
    torch.testing.assert_close(own, dict(whole.personal or {}), rtol=0, atol=0)


def test_a_local_alpha_is_the_same_by_either_key(run):
    common = *SMALL_SEARCH, "mode=personalized"
    new = run(*common, "keep_local=[alpha]")
    old = run(*common, "privacy.local_alpha=true", out="old")
    assert (new.metrics, new.results["clients"]) == (old.metrics, old.results["clients"])
    assert new.results["genotype"] is None


def test_a_head_that_stays_is_not_sent_and_its_client_can_be_exported(run):
    common = *FEDAVG, "mode=personalized"
    with crossings() as crossed:
        kept = run(*common, "keep_local=[head]", "rounds=1")
    assert kept.results["parameters"] - len(vector(crossed[0].up)) == 512 * 10 + 10
    client = kept.results["clients"][0]
    assert fednas.load_model(kept, client["id"]).card.test_accuracy == client["test_accuracy"]
    with pytest.raises(FedNASError, match="no global one"):
        fednas.load_model(kept)


def test_a_stored_run_imports_no_rule_without_trust(run):
    done = run(
        *FEDAVG, "mode=personalized", "rounds=1", "keep_local=[fednas.learners.sharing:head]"
    )
    shutil.rmtree(done.folder / "sites")  # so that the model has to be made again
    with pytest.raises(FedNASError, match=r"sharing:head.*add --trust"):
        fednas.load_model(done, "0")


@pytest.mark.parametrize(
    ("entry", "message"), [("norms", "matches no tensor.*such as 0.weight"), ("no:rule", "import")]
)
def test_an_entry_that_keeps_nothing_is_refused(run, entry, message):
    with pytest.raises(FedNASError, match=message):
        run(*FEDAVG, "mode=personalized", f"keep_local=['{entry}']")
