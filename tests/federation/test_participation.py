"""Who takes part, and when a phase ends."""

import csv
import itertools
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest

import fednas
from fednas.federation import stage
from fednas.federation.channel import Channel
from fednas.federation.state import Snapshot, State
from fednas.planning.simulation import Simulation
from fednas.site.scoring import Score
from fednas.site.training import Train
from tests import support
from tests.federation.bench import SMALL_NETWORK, Bench, crossings
from tests.runs import FEDAVG, SMALL_SEARCH, outcome, tasks_performed


def test_clients_drop_out_independently_at_the_rate(tmp_path):
    many = "dataset.limit=null", "partition=iid", "partition.clients=100", "client_dropout=0.25"
    bench, asked = Bench(tmp_path, *SMALL_NETWORK, *many), np.zeros((50, 100))
    start = bench.stage.initial_state().latest.shared
    for round, row in enumerate(asked):
        line = Channel(lambda envelopes: (None for _ in envelopes), bench.roster)
        bench.stage.round(State(Snapshot(round, start)), line)
        row[list(map(int, line.absent))] = 1
    assert asked.mean() == pytest.approx(0.75, abs=0.02)
    for axis, count in enumerate(asked.shape):  # neither a client nor a round is special
        assert asked.sum(axis).var() == pytest.approx(count * 0.75 * 0.25, rel=0.5)


def test_a_client_that_drops_out_is_sent_the_model_and_sends_nothing(run):
    with crossings() as crossed:
        done = run(*SMALL_NETWORK, "client_dropout=0.5", "rounds=6", "eval_every=6")
    trainings = [each for each in crossed if isinstance(each.task, Train)]
    assert {0} < {row["clients"] for row in done.metrics}
    assert done.results["status"] == "finished"
    for row in done.metrics:
        sent = [each.up.nbytes for each in trainings if each.task.round == row["round"]]
        assert (row["clients"], row["dropped"]) == (len(sent), 3 - len(sent))
        assert row["bytes_up"] == sum(sent)
        assert row["bytes_down"] == 3 * trainings[0].down.nbytes


@pytest.mark.parametrize("mode", ["global", "personalized"])
def test_unseen_clients_never_train_steer_nothing_and_are_scored_apart(run, mode):
    overrides = "baseline=fedavg", f"mode={mode}", "partition.clients=4", "unseen_clients=0.5"
    with tasks_performed() as tasks:
        done = run(*overrides)
    results = done.results
    unseen = [each for each in results["clients"] if each.get("unseen")]
    seen = [each for each in results["clients"] if each not in unseen]
    assert {str(t.site) for t in tasks if isinstance(t, Train)} == {each["id"] for each in seen}
    assert len(unseen) == 2
    if mode == "personalized":
        assert results["val_accuracy"] == fmean(each["val_accuracy"] for each in seen)
        assert results["test_accuracy"] == fmean(each["test_accuracy"] for each in seen)
        assert results["unseen_test_accuracy"] == fmean(each["test_accuracy"] for each in unseen)
        model = fednas.load_model(done, unseen[1]["id"])
        assert model.card.test_accuracy == unseen[1]["test_accuracy"]
        return
    federation = Simulation(support.settings(*overrides)).federation
    model, pixels = fednas.load_model(done), federation.images.pixels.open()
    ids = {each["id"] for each in unseen}
    apart = [shard for each in federation.clients if each.id in ids for shard in each.shards]
    assert sum(map(len, apart)) == sum(e["train"] + e["val"] + e["test"] for e in unseen)
    named = model.probabilities(pixels[np.concatenate([each.rows for each in apart])]).argmax(1)
    hits = named == np.concatenate([each.labels for each in apart])
    assert results["unseen_test_accuracy"] == pytest.approx(hits.mean())


@pytest.mark.parametrize(
    ("scores", "every", "ended"),
    [
        ([0.1, 0.5, 0.5], 1, False),
        ([0.1, 0.5, 0.5, 0.4], 1, True),
        ([0.5, 0.1, 0.6, 0.4], 1, False),
        ([None, 0.5, None, 0.4, 0.3], 2, False),  # the last is only the score of a final round
        ([None, 0.5, None, 0.4, None, 0.3], 2, True),
    ],
)
def test_patience_counts_scores_without_a_gain(tmp_path, scores, every, ended):
    history = tuple({"clients": 3} | ({"val_accuracy": x} if x else {}) for x in scores)
    training = Bench(tmp_path, *FEDAVG, "rounds=9", "patience=2").stage
    training.eval_every = every
    reason = training.ended_by(State(Snapshot(len(history), None), history=history))
    assert reason == ("patience" if ended else None)


def test_patience_ends_a_run_for_good(run):
    stuck = *FEDAVG, "lr=1e-9", "patience=2"
    done = run(*stuck, "rounds=9").results
    assert (done["rounds"], done["selected_round"]) == (3, 1)
    assert done["phases"]["train"]["ended_by"] == "patience"
    with tasks_performed() as tasks:
        assert run(*stuck, "rounds=12").results["rounds"] == 3
    assert not tasks


def test_a_run_that_the_clock_ends_equals_one_of_that_many_rounds(run, monkeypatch):
    monkeypatch.setattr(
        stage, "time", SimpleNamespace(perf_counter=itertools.count(step=10).__next__)
    )
    common = *SMALL_SEARCH, "eval_every=3"
    timed = run(*common, "rounds=9", "retrain.rounds=9", "max_seconds=15")
    counted = run(*common, "rounds=2", "retrain.rounds=2", out="counted")
    (results, metrics), expected = outcome(timed), outcome(counted)
    for phase in results["phases"].values():
        assert phase["ended_by"] == "max_seconds"
        phase["ended_by"] = "rounds"
    assert (results, metrics) == expected
    times = list(csv.reader((timed.folder / "times.csv").read_text().splitlines()))
    expected = [[phase, round, "10"] for phase in ("search", "retrain") for round in "12"]
    assert [row[:3] for row in times[1:]] == expected


@pytest.mark.parametrize("silent", [Train, Score])
def test_a_run_without_an_update_or_without_a_score_is_not_finished(run, silent):
    with crossings(lambda task, answer: None if isinstance(task, silent) else answer):
        results = run(*SMALL_NETWORK, "mode=personalized").results
    assert (results["status"], results["test_accuracy"]) == ("unanswered", None)
