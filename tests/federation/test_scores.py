from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, recall_score, roc_auc_score

from fednas.data.images import Shard
from fednas.data.splits import Client
from fednas.federation.evaluate import evaluate
from fednas.federation.metrics import accuracies, class_report
from fednas.federation.tasks import Predictions


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(2, 5), st.integers(2, 40))
def test_scores_equal_scikit_learns(seed, classes, images):
    rng = np.random.default_rng(seed)
    logits, labels = rng.normal(size=(images, classes)), rng.integers(classes, size=images)
    present, named = np.unique(labels), logits.argmax(1)
    recalls = recall_score(labels, named, labels=present, average=None)
    assert accuracies(logits, labels) == pytest.approx(
        (accuracy_score(labels, named), recalls.mean())
    )
    report = class_report(logits, labels)
    assert [each for each in report["class_recall"] if each is not None] == pytest.approx(recalls)
    if len(present) > 1:
        chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        areas = [roc_auc_score(labels == label, chances[:, label]) for label in present]
        assert report["auroc"] == pytest.approx(np.mean(areas), abs=1e-6)


def test_one_class_has_no_auroc():
    report = class_report(np.eye(2), np.array([1, 1]))
    assert report == {"class_recall": [None, 0.5], "auroc": None}


def test_an_output_that_is_not_finite_is_never_right():
    logits = np.array([[np.nan, 0], [np.inf, 0], [1, 0]])
    assert accuracies(logits, np.zeros(3, dtype=int))[0] == 1 / 3


def shard(right, wrong=0):
    """The model below always says class 0."""
    return Shard(np.arange(right + wrong), np.array([0] * right + [1] * wrong, dtype=int))


def scores(clients, test=None, personalized=False, tested=True):
    federation = SimpleNamespace(clients=clients, test=test or shard(0))
    phase = SimpleNamespace(federation=federation, personalized=personalized, tested=tested)
    phase.members, phase.unseen = clients, frozenset()
    phase.score_task = lambda client, *_: client

    def execute(scored):
        for client in scored:
            assert tested or not len(client.test)
            val, test = (np.tile([1.0, 0.0], (len(s), 1)) for s in (client.val, client.test))
            yield Predictions(val, test, -test if personalized else None)

    return evaluate(None, phase, execute, None)


CLIENTS = [
    Client(0, "small", train=shard(1, 2), val=shard(1), test=shard(1, 3)),
    Client(1, "large", train=shard(9, 1), val=shard(1, 3), test=shard(12, 4)),
]


def test_global_scores_count_every_image_once():
    result = scores(CLIENTS)
    assert (result["val_accuracy"], result["test_accuracy"]) == (2 / 5, 13 / 20)
    assert (result["test_balanced_accuracy"], result["majority_accuracy"]) == (0.5, 13 / 20)


def test_a_test_set_of_several_pieces_is_scored_whole():
    clients = [Client(0, "only", shard(3), shard(1), shard(0))]
    assert scores(clients, test=shard(2048, 1))["test_accuracy"] == 2048 / 2049


def test_personalized_scores_are_means_over_clients():
    result = scores(CLIENTS, personalized=True)
    expected = {
        "val_accuracy": 0.625,
        "test_accuracy": 0.5,
        "test_weighted_accuracy": 13 / 20,
        "test_deviation": 0.25,
        "test_worst_tenth": 0.25,
        "majority_accuracy": 0.75,
    }
    assert {name: result[name] for name in expected} == expected
    own = [(each["test_accuracy"], each["unadapted_test_accuracy"]) for each in result["clients"]]
    assert own == [(0.25, 0.75), (0.75, 0.25)]


def test_a_search_that_will_be_retrained_never_sees_test_images():
    result = scores(CLIENTS, test=shard(5), tested=False)
    assert set(result) == {"val_accuracy", "val_balanced_accuracy"}
