import numpy as np

from fednas.data.images import Shard
from fednas.data.splits import Client
from fednas.federation import coverage, evaluate, pooling
from fednas.planning.simulation import member
from fednas.site.metrics import Accuracies, FinalMetrics, Metrics, Predictions
from fednas.site.scoring import Scores
from tests.federation.bench import Bench
from tests.runs import SMALL_SEARCH


def shard(right, wrong=0):
    """The model below always says class 0."""
    return Shard(np.arange(right + wrong), np.array([0] * right + [1] * wrong, dtype=int))


def answer(client, personalized, min_images):
    val, test = (
        Predictions(np.tile([1.0, 0.0], (len(each), 1)), each.labels)
        for each in (client.val, client.test)
    )
    opposite = Predictions(-test.logits, test.labels)
    figures = Scores(
        val=Metrics.of(val, min_images),
        test=FinalMetrics.of(test, min_images),
        unadapted_test=Accuracies.of(opposite, min_images) if personalized else None,
    )
    site = member(client, 2, min_images)
    return evaluate.Scored(site, figures, {"val": site.counts[1], "test": site.counts[2]})


def scores(clients, personalized=False, absent=(), min_images=1):
    sites = [answer(x, personalized, min_images) for x in clients if x.id not in absent]
    members = [member(client, 2, min_images) for client in clients if client.is_real]
    evaluation = evaluate.CollectedScores(sites, {})
    return pooling.all_scores(evaluation, members, frozenset(), personalized)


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
    for piece in shard(2048), shard(0, 1):
        clients.append(Client(1, "test set", shard(0), shard(0), piece, is_real=False))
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
    assert scores(CLIENTS, absent={"small", "large"})["test_accuracy"] is None


def test_a_site_that_withholds_its_figures_is_named_and_counts_in_none():
    result = scores(CLIENTS, personalized=True, min_images=5)
    assert (result["test_accuracy"], result["withheld_scores"]) == (0.75, ["small"])
    assert (result["val_accuracy"], result["clients"][0]) == (None, {})
    assert [site["id"] for site in result["sites"]] == ["large"]


def test_a_rare_class_still_counts_in_the_balanced_accuracy_when_its_row_is_withheld():
    result = scores(CLIENTS[1:], min_images=5)
    assert (result["confusion"], result["class_recall"]) == ([[0, 0, 12]], [1, None])
    assert (result["test_accuracy"], result["test_balanced_accuracy"]) == (0.75, 0.5)


def test_a_search_that_will_be_retrained_never_sees_test_images(tmp_path):
    bench = Bench(tmp_path, *SMALL_SEARCH, "rounds=1")
    (state,) = bench.states()
    assert set(coverage.published(state.selected.scores)) == {
        "val_accuracy",
        "val_balanced_accuracy",
    }
    answers = [Scores.model_validate_json(each.up.header) for each in bench.crossed[3:]]
    assert [each.test for each in answers] == [None] * 3
