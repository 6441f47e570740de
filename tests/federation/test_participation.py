"""Who takes part, and when a phase ends."""

import csv
import itertools
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fednas
from fednas.data.splits import Client
from fednas.federation import loop
from fednas.federation.ending import EarlyEnd
from fednas.federation.meter import Meter
from fednas.federation.state import State
from fednas.federation.tasks import Train
from fednas.tensors import Tensors
from tests.federation.test_loop import phase_of
from tests.runs import FEDAVG, SMALL_SEARCH, outcome, tasks_performed


def test_clients_drop_out_independently_at_the_rate():
    phase = phase_of("client_dropout=0.25")
    counts = [len(phase.answering(phase.members, round)) for round in range(2000)]
    assert (np.mean(counts), np.var(counts)) == pytest.approx((3 * 0.75, 3 * 0.75 * 0.25), rel=0.08)


def test_a_client_that_drops_out_is_sent_the_model_and_sends_nothing(run):
    with tasks_performed() as tasks:
        done = run(*FEDAVG, "client_dropout=0.5", "rounds=6", "eval_every=6")
    size = 4 * done.results["parameters"]
    assert {0} < {row["clients"] for row in done.metrics}
    assert done.results["status"] == "finished"
    for row in done.metrics:
        trained = sum(isinstance(task, Train) and task.round == row["round"] for task in tasks)
        assert (row["clients"], row["dropped"]) == (trained, 3 - trained)
        assert (row["bytes_up"], row["bytes_down"]) == (trained * size, 3 * size)


@pytest.mark.parametrize("mode", ["global", "personalized"])
def test_unseen_clients_never_train_steer_nothing_and_are_scored_apart(run, mode):
    with tasks_performed() as tasks:
        done = run("baseline=fedavg", f"mode={mode}", "partition.clients=4", "unseen_clients=0.5")
    results = done.results
    unseen = [each for each in results["clients"] if each.get("unseen")]
    seen = [each for each in results["clients"] if each not in unseen]
    assert {t.client.id for t in tasks if isinstance(t, Train)} == {each["id"] for each in seen}
    assert len(unseen) == 2
    if mode == "personalized":
        assert results["val_accuracy"] == fmean(each["val_accuracy"] for each in seen)
        assert results["test_accuracy"] == fmean(each["test_accuracy"] for each in seen)
        assert results["unseen_test_accuracy"] == fmean(each["test_accuracy"] for each in unseen)
        model = fednas.load_model(done, unseen[1]["id"])
        assert model.card.test_accuracy == unseen[1]["test_accuracy"]
        return
    model, pixels = fednas.load_model(done), tasks[0].pixels.open()
    ids = {each["id"] for each in unseen}
    apart = [task.client.test for task in tasks if task.client.id in ids and task.round == 1]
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
def test_patience_counts_scores_without_a_gain(scores, every, ended):
    history = tuple({} if score is None else {"val_accuracy": score} for score in scores)
    assert bool(EarlyEnd(patience=2).reason(State(None, history=history), every)) == ended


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
        loop, "time", SimpleNamespace(perf_counter=itertools.count(step=10).__next__)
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


def test_the_servers_own_test_set_is_no_traffic():
    tasks = [task_of(images) for images in (3, 0, 1)]
    meter = Meter(lambda its: [SimpleNamespace(nbytes=10**n, macs=1) for n, _ in enumerate(its)])
    assert len(list(meter(tasks))) == 3
    assert (meter.up, meter.down, meter.macs) == (101, 2 * 8, 3)


def task_of(images):
    shared = Tensors.of({"w": torch.zeros(2)})
    return SimpleNamespace(client=Client(0, "", range(images), (), ()), shared=shared)
