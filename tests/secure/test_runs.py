"""Whole simulated runs with secure aggregation."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch

import fednas
import fednas.cli
from fednas.errors import FedNASError
from fednas.learners.supervised import Learner
from fednas.site.messages import unpacked
from fednas.store.checkpoint import Checkpoints
from tests import support
from tests.backbones import ONE
from tests.federation.bench import EVOLUTION, SMALL_NETWORK, Bench, crossings
from tests.runs import SMALL_SEARCH, Crash, models_met, outcome

SECURE = "secure_aggregation=true"
ENOUGH = "partition=iid", "dataset.limit=300"
PERSONAL = *SMALL_NETWORK, *ENOUGH, "mode=personalized"
FROZEN = *ENOUGH, "rounds=0", "val_share=0.2"
PRIVATE = "privacy=dp", "privacy.noise=0.5", "privacy.repeatable=true", "privacy.clip=0.1"


def readable(crossed):
    """The names of all arrays that reached the coordinator, but for the protocol's own."""
    protocol = {"nonce", "weights", "images", "exponents", "named", "masked", "sealed_seeds"}
    names = {name.partition(":")[0] for each in crossed for name in unpacked(each.up.payload)}
    return names - protocol - {"self_seeds", "pair_seeds"}


@pytest.mark.parametrize(
    "overrides",
    [
        (*SMALL_SEARCH, "partition=iid"),
        (*PERSONAL, "baseline=scaffold", "clients_per_round=2"),
        (*PERSONAL, "baseline=ditto", "server=fedavgm", "keep_local=[norms]"),
        (*PERSONAL, *PRIVATE, "clients_per_round=1"),
    ],
    ids=["search", "scaffold", "ditto", "private"],
)
def test_a_masked_round_is_the_plain_one_but_for_rounding(tmp_path, overrides):
    plain = Bench(tmp_path / "plain", *overrides, "rounds=1")
    masked = Bench(tmp_path / "masked", *overrides, "rounds=1", SECURE)
    masked.stage.server = plain.stage.server  # runs that differ would not share their noise
    ours, theirs = (bench.states()[-1].latest.shared for bench in (masked, plain))
    torch.testing.assert_close(ours.flat, theirs.flat, rtol=2e-7, atol=3e-8)
    assert not ours.flat.equal(plain.stage.initial_state().latest.shared.flat)
    assert (readable(masked.crossed), readable(plain.crossed)) == (set(), {"flat"})


def test_a_private_round_looks_alike_to_every_site_whoever_was_sampled(tmp_path):
    bench = Bench(tmp_path, *PERSONAL, *PRIVATE, "clients_per_round=1", "rounds=4", SECURE)
    sampled = [state.history[-1]["clients"] for state in bench.states()]
    steps = [x.task for x in bench.crossed if x.task.kind == "unmask" and x.task.name == "update"]
    assert min(sampled) < 2
    assert [task.answerers for task in steps] == [(0, 1, 2)] * 12


def test_a_site_that_diverges_says_so_and_the_others_are_averaged(tmp_path, monkeypatch):
    train_round = Learner.train_round

    def diverging(learner, visit):
        result = train_round(learner, visit)
        return result._replace(loss=np.nan) if visit.feed.client == 1 else result

    monkeypatch.setattr(Learner, "train_round", diverging)
    masked, plain = (
        Bench(tmp_path / x, *PERSONAL, "rounds=1", x).states()[-1] for x in (SECURE, "seed=0")
    )
    assert masked.history[0]["left_out"] == ["1"]
    torch.testing.assert_close(masked.latest.shared.flat, plain.latest.shared.flat)


def test_a_kill_at_every_step_ends_in_the_same_bits(run, finished, backbones):
    choice = *backbones, *ONE, *ENOUGH, "tuning=lora", "rounds=1", SECURE, "privacy.repeatable=true"

    def crashing(kind, task, answer):
        if (task.stage, task.kind, task.site) == ("train", kind, 1):
            raise Crash
        return answer

    for kind in "train_backbone", "mask", "unmask", "compare_tuning":
        with crossings(partial(crashing, kind)), pytest.raises(Crash):
            run(*choice)
    assert outcome(run(*choice)) == outcome(finished(*choice))


def test_the_rotation_costs_no_accuracy_and_the_coordinator_cannot_read_the_head(
    finished, backbones
):
    choice = *backbones, *ONE[:2], *FROZEN, "dataset.limit=450"
    masked, plain = finished(*choice, SECURE), finished(*choice)
    images = support.federation(*choice).images.pixels.open()[:100]
    for client in (None, "1"):
        ours, theirs = (fednas.load_model(x, client).probabilities(images) for x in (masked, plain))
        np.testing.assert_allclose(ours, theirs, atol=0.02)
    ours, theirs = (
        Checkpoints(each.folder / "checkpoint/heads").load_final().latest.shared
        for each in (masked, plain)
    )
    (name,) = (name for name in ours if name.startswith("head/"))
    assert ours[name][1:].norm().item() == pytest.approx(theirs[name][1:].norm().item(), rel=0.01)
    assert abs(np.corrcoef(ours[name][1:].flatten(), theirs[name][1:].flatten())[0, 1]) < 0.3


@pytest.mark.parametrize("baseline", ["fednas", "fedavg"])
def test_a_site_that_alone_affords_a_network_solves_and_tunes_it_at_home(
    run, backbones, baseline, tmp_path
):
    two_sites = "partition=iid", "partition.clients=2", "dataset.limit=200"
    budgets = "search.budgets=[5MMAC,1.5MMAC]", "search.pick=largest"
    choice = *backbones, *two_sites, *budgets, "tuning=lora", "rounds=1"
    with crossings() as crossed:
        stored = run(*choice, SECURE, f"baseline={baseline}")
    client = stored.results["clients"][0]
    of_its_network = [
        each
        for each in crossed
        if hasattr(each.task, "blueprint")
        and each.task.blueprint.network.genotype == client["genotype"]
    ]
    assert {each.task.site for each in of_its_network} == {0}
    assert not {"sum_features", "average_head"} & {each.task.kind for each in of_its_network}
    assert not any(x.task.kind == "mask" and x.task.name == "update" for x in crossed)
    assert client["test_accuracy"] > 0.3  # chance is 0.1
    scored = fednas.load_model(stored, "0").network.state_dict()
    (stored.folder / "sites/0/model.json").unlink()
    again = fednas.load_model(stored, "0").network.state_dict()
    torch.testing.assert_close(again, scored, rtol=0, atol=0)


def test_a_head_that_will_be_trained_starts_from_the_sites_mean_and_no_sums_are_sent(run):
    with crossings() as crossed:
        stored = run(*SMALL_NETWORK, *ENOUGH, "closed_form_head=true", "rounds=0", SECURE)
    assert "sum_features" not in {each.task.kind for each in crossed}
    assert not readable(crossed)
    assert stored.results["test_accuracy"] > 0.6


def test_evolution_sends_only_lone_sites_scores_in_the_clear(run):
    with crossings() as crossed, models_met() as met:
        stored = run(*EVOLUTION, *ENOUGH, "search.trial_epochs=0", "rounds=2", SECURE)
    in_clear = {(x.task.kind, x.task.site) for x in crossed if readable([x])}
    assert in_clear == {("score_head", 1)}  # which is alone with its budget
    assert min(client["test_accuracy"] for client in stored.results["clients"]) > 0.4
    first, second = (
        x for task, x in met if (task.stage, task.kind, task.site) == ("train", "train", 1)
    )
    assert not first["head.weight"].equal(second["head.weight"])


def test_small_sites_take_part_and_only_their_pooled_recalls_are_told(run, capsys):
    tiny = "partition=iid", "partition.clients=20", "dataset.limit=300", "mode=personalized"
    with crossings() as crossed:
        stored = run(*SMALL_NETWORK, *tiny, "rounds=1", SECURE, "report=true")
    plain = run(*SMALL_NETWORK, *tiny, "rounds=1", out="plain").results
    results = stored.results
    assert not any(b"accuracy" in each.up.header for each in crossed)
    assert (results["status"], len(results["withheld_scores"])) == ("finished", 20)
    assert results["test_balanced_accuracy"] == pytest.approx(
        np.mean(
            [
                plain["class_recall"][x]
                for x, r in enumerate(results["class_recall"])
                if r is not None
            ]
        )
    )
    assert fednas.load_model(stored, "0", trust=True).card.client == "0"
    assert fednas.cli.main(["resume", str(stored.folder)]) == 0
    assert "too few test images" in capsys.readouterr().out


def test_a_study_too_small_for_any_score_still_gives_its_models(run, capsys):
    stored = run(*SMALL_NETWORK, "partition=iid", "mode=personalized", SECURE, "report=true")
    assert (stored.results["status"], stored.results["test_accuracy"]) == ("finished", None)
    assert fednas.load_model(stored, "0", trust=True).card.test_accuracy is None
    assert fednas.cli.main(["resume", str(stored.folder)]) == 0
    assert "too few test images" in capsys.readouterr().out


def test_a_run_whose_sites_withhold_only_validation_scores_takes_its_last_round(run, capsys):
    small = "partition=iid", "dataset.limit=90", "mode=personalized"
    stored = run(*SMALL_NETWORK, *small, SECURE, "report=true")
    assert (stored.results["val_accuracy"], stored.results["selected_round"]) == (None, 2)
    assert fednas.cli.main(["resume", str(stored.folder)]) == 0
    assert "(validation withheld by the sites)" in capsys.readouterr().out


class Halving(Learner):
    def compress(self, sent, received):
        return {"half": sent.flat.half()}


@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        ((*SMALL_NETWORK, f"baseline._target_={__name__}.Halving"), "has a `compress` hook"),
        (EVOLUTION, "search.trial_epochs=0"),
        ((*SMALL_NETWORK, "clients_per_round=1"), "Raise clients_per_round"),
        ((*SMALL_NETWORK, "partition=iid", "partition.clients=1"), "Add a site"),
    ],
)
def test_what_cannot_be_masked_is_refused_by_name(run, overrides, says):
    with pytest.raises(FedNASError, match=says):
        run(*overrides, SECURE)


def test_a_private_runs_export_holds_no_score_and_no_checksum(run, tmp_path):
    stored = run(*SMALL_SEARCH, "rounds=1", "retrain.rounds=1", "privacy=dp", "privacy.noise=1")
    fednas.load_model(stored).export(tmp_path / "export")
    shutil.copy(stored.folder / "genotype.json", tmp_path / "export")
    everything = b"".join(path.read_bytes() for path in (tmp_path / "export").iterdir())
    card = fednas.load_model(tmp_path / "export").card
    assert (card.test_accuracy, card.warnings, card.origin) == (None, (), ())
    assert stored.results["origin"][0]["seen"].encode() not in everything
