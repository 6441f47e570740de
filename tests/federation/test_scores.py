import numpy as np

from fednas.data.images import Shard
from fednas.data.splits import Client
from fednas.federation import evaluate
from fednas.federation.roster import Roster
from fednas.planning.simulation import member
from fednas.site import tally
from fednas.site.messages import Scores
from fednas.site.tally import Tally
from tests.federation.bench import Bench
from tests.runs import SMALL_SEARCH


def shard(right, wrong=0):
    """The model below always says class 0."""
    return Shard(np.arange(right + wrong), np.array([0] * right + [1] * wrong, dtype=int))


def answer(client, personalized):
    val, test = (np.tile([1.0, 0.0], (len(each), 1)) for each in (client.val, client.test))
    labels = client.test.labels
    scores = Scores(
        val=Tally.of(val, client.val.labels),
        test=Tally.of(test, labels, in_full=True),
        unadapted_test=Tally.of(-test, labels) if personalized else None,
    )
    return scores, tally.histograms(test, labels)


def scores(clients, personalized=False, tested=True, absent=()):
    members = [member(client, classes=2) for client in clients]
    roster = Roster(("a", "b"), 1, (8, 8), tuple(each for each in members if each.train))
    answers = [None if x.id in absent else answer(x, personalized) for x in clients]
    scored = zip(members, answers, strict=True)
    return evaluate.pooled(scored, roster, frozenset(), personalized, tested)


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
    clients += [Client(1, "test set", shard(0), shard(0), x) for x in (shard(2048), shard(0, 1))]
    result = scores(clients)
    assert (result["test_accuracy"], result["sites"]) == (2048 / 2049, [])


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


def test_an_absent_site_counts_in_no_score():
    result = scores(CLIENTS, personalized=True, absent={"small"})
    assert (result["test_accuracy"], result["clients"][0]) == (0.75, {})
    assert scores(CLIENTS, absent={"small", "large"}) is None


def test_a_search_that_will_be_retrained_never_sees_test_images(tmp_path):
    bench = Bench(tmp_path, *SMALL_SEARCH, "rounds=1")
    (state,) = bench.states()
    assert set(state.selected.scores) == {"val_accuracy", "val_balanced_accuracy"}
    answers = [Scores.model_validate_json(each.up.header) for each in bench.crossed[3:]]
    assert [each.test for each in answers] == [Tally()] * 3
