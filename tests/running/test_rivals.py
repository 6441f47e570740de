"""The recent personalized methods, and those that name a setting, in whole runs."""

import numpy as np
import pytest
import torch

import fednas
from fednas.errors import FedNASError
from fednas.learners.fedproto import FedProto
from fednas.site.messages import unpacked
from tests import support
from tests.backbones import ONE
from tests.federation.bench import SMALL_NETWORK, Bench, crossings
from tests.runs import Crash, outcome, tasks_performed
from tests.secure.test_runs import SECURE, readable

RECENT = "fedbabu", "fedrod", "fedproto", "fedala", "feddbe"
PERSONAL = *SMALL_NETWORK, "mode=personalized"
SKEWED = *PERSONAL, "dataset.limit=150", "partition.alpha=0.2", "rounds=1"


@pytest.mark.parametrize("baseline", RECENT)
def test_a_masked_run_resumes_exactly_and_each_stored_model_is_the_scored_one(run, baseline):
    choice = *PERSONAL, f"baseline={baseline}", "partition=iid", "dataset.limit=150", SECURE
    choice += "rounds=3", "eval_every=3", "adapt_epochs=1"
    with tasks_performed(crash_at=7), pytest.raises(Crash):
        run(*choice)
    with crossings() as crossed:
        whole = run(*choice, out="whole")
    assert outcome(run(*choice)) == outcome(whole)
    assert readable(crossed) == set()

    federation = support.federation(*choice)
    test, model = federation.clients[0].test, fednas.load_model(whole, "0", trust=True)
    predicted = model.probabilities(federation.images.pixels.open()[test.rows]).argmax(1)
    assert np.mean(predicted == test.labels) == whole.results["clients"][0]["test_accuracy"]


@pytest.mark.parametrize("baseline", ["fedproto", "feddbe"])  # which send tensors of their own
def test_it_trains_backbones_under_masks_also_at_a_site_that_alone_has_its_network(
    run, backbones, baseline
):
    choice = *backbones, ONE[0], "space.sizes=[16,32]", ONE[2], "search.budgets=[3MMAC,1MMAC,1MMAC]"
    choice += f"baseline={baseline}", "tuning=lora", "partition=iid", "dataset.limit=150"
    with crossings() as crossed:
        stored = run(*choice, "eval_every=2", "adapt_epochs=1", "batch_size=64", SECURE)
    masked = [x.task for x in crossed if x.task.kind == "mask" and x.task.name == "update"]
    assert {task.site for task in masked} == {1, 2}
    assert (stored.results["status"], stored.results["updates_left_out"]) == ("finished", 0)
    assert all(client["test_accuracy"] > 0.2 for client in stored.results["clients"])


def class_means_sent(bench):
    """By site and then by class."""
    trainings = (each for each in bench.crossed if each.task.kind == "train")
    sent = {each.task.site: unpacked(each.up.payload) for each in trainings}
    return {site: {int(x.partition(":")[2]): sent[site][x] for x in sent[site]} for site in sent}


def test_fedproto_sends_only_class_means_and_under_masks_only_those_that_hide_a_site(tmp_path):
    plain = Bench(tmp_path / "plain", *SKEWED, "baseline=fedproto")
    masked = Bench(tmp_path / "masked", *SKEWED, "baseline=fedproto", SECURE)
    in_clear, under_masks = (bench.states()[-1].latest.shared for bench in (plain, masked))
    counts = np.stack([client.counts[0] for client in plain.roster.clients])
    sent = class_means_sent(plain)
    assert [set(sent[site]) for site in range(3)] == [set(np.flatnonzero(x)) for x in counts]

    hides = (np.count_nonzero(counts, 0) >= 2) & (counts.sum(0) >= 5)
    assert 0 < hides.sum() < 10
    for label in range(10):
        sums = [counts[site, label] * sent[site][label] for site in sent if label in sent[site]]
        pooled, name = sum(sums) / counts[:, label].sum(), f"class_mean:{label}"
        np.testing.assert_allclose(in_clear[name], pooled, atol=1e-6)
        np.testing.assert_allclose(under_masks[name], pooled if hides[label] else 0, atol=1e-6)


def test_in_the_clear_a_site_withholds_the_mean_of_a_class_with_too_few_images(tmp_path):
    bench = Bench(tmp_path, *SKEWED, "baseline=fedproto")
    object.__setattr__(bench.worker.holdings, "min_images", 5)
    bench.stage.round(bench.stage.initial_state(), bench.line())
    for site, means in class_means_sent(bench).items():
        counts = bench.roster.clients[site].counts[0]
        assert set(means) == set(np.flatnonzero(counts >= 5)) != set(np.flatnonzero(counts))


def test_a_count_that_no_client_can_have_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(FedProto, "images_behind", lambda *_: 10_000)
    with pytest.raises(FedNASError, match="must give a whole number from 0 to the client's"):
        Bench(tmp_path, *SKEWED, "baseline=fedproto").states()


def test_feddbe_agrees_on_one_mean_under_masks_and_keeps_it(tmp_path):
    choice = *SKEWED, "baseline=feddbe", "rounds=2"
    plain = Bench(tmp_path / "plain", *choice).states()
    first, second = Bench(tmp_path / "masked", *choice, SECURE).states()
    agreed = first.latest.shared["feature_mean:all"]
    assert agreed.any()
    assert agreed.equal(second.latest.shared["feature_mean:all"])
    torch.testing.assert_close(agreed, plain[-1].latest.shared["feature_mean:all"])


def test_fedbabus_head_stays_at_its_start_even_under_noise(tmp_path):
    private = "privacy=dp", "privacy.noise=1", "privacy.repeatable=true"
    bench = Bench(tmp_path, *PERSONAL, "baseline=fedbabu", "rounds=1", *private)
    start, end = bench.stage.initial_state().latest.shared, bench.states()[-1].latest.shared
    assert {name for name in start if start[name].equal(end[name])} == {"head.weight", "head.bias"}


def test_fedbabu_on_a_frozen_body_is_fine_tuning_alone(tmp_path):
    bench = Bench(tmp_path, *PERSONAL, "baseline=fedbabu", "rounds=1", "freeze_backbone=true")
    (state,) = bench.states()
    assert state.latest.shared.flat.equal(bench.stage.initial_state().latest.shared.flat)
    assert state.selected.scores["adaptation_gain"] > 0


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("fedper", "keep_local=[head]"),
        ("fedbn", "keep_local=[norms]"),
        ("fedprox", "proximal=0.01"),
    ],
)
def test_a_papers_name_stands_for_its_setting(tmp_path, name, setting):
    named, spelt_out, fedavg = (
        Bench(tmp_path, *PERSONAL, "batch_size=4", "eval_every=2", x).states()[-1].latest.sha256()
        for x in (f"baseline={name}", setting, "seed=0")
    )
    assert named == spelt_out != fedavg


@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        ("baseline=fedbn model=cnn", "this network has none"),
        ("baseline=fedprox proximal=0", "makes it FedAvg"),
        ("baseline=fedproto privacy=dp privacy.noise=1", "does not cover all"),
        ("baseline=feddbe privacy=dp privacy.noise=1", "does not cover all"),
        (f"baseline=fedproto clients_per_round=1 {SECURE}", "Raise clients_per_round"),
        ("baseline=fedrod compile=true", "Remove compile=true"),
    ],
)
def test_what_cannot_work_is_refused(run, overrides, says):
    with pytest.raises(FedNASError, match=says):
        run("mode=personalized", "dataset.limit=60", *overrides.split())
