import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.nn import functional as F

from fednas.cli import main
from fednas.errors import ClientError
from fednas.learners.search import SearchLearner
from fednas.learners.supervised import Learner
from fednas.models.derived import DerivedNetwork
from fednas.models.spec import NetworkSpec
from fednas.site.training import Train
from fednas.spaces import genotype_text
from fednas.spaces.genotype import derive
from fednas.store.checkpoint import Checkpoints
from tests import methods, support
from tests.runs import FEDAVG, SMALL_SEARCH, change_tests, models_met, outcome, warnings_given

CANDIDATES = ("none", "skip_connect", "dil_conv_3x3")
METHODS = {
    "search and retraining": SMALL_SEARCH,
    "personalized search": methods.SEARCH,
    "adapted fedavg": methods.METHODS["adapted fedavg"],
}


@pytest.fixture
def reference(finished):
    return lambda method: finished(*METHODS[method])


def choices(run):
    results = run.results
    own = [client.get("genotype") for client in results["clients"]]
    rows = [
        {k: v for k, v in row.items() if "test" not in k and "scoring" not in k}
        for row in run.metrics
    ]
    return results["state_sha256"], results["selected_round"], results["genotype"], own, rows


def test_the_same_seed_gives_the_same_bits(reference, run):
    first = reference("search and retraining")
    torch.manual_seed(123)
    assert outcome(run(*SMALL_SEARCH)) == outcome(first)
    other = run(*SMALL_SEARCH, "seed=1", out="other")
    assert other.results["state_sha256"] != first.results["state_sha256"]


@pytest.mark.parametrize("method", METHODS)
def test_scrambled_test_labels_change_no_weight_and_no_choice(reference, run, monkeypatch, method):
    honest = reference(method)
    rng = np.random.default_rng(0)
    change_tests(monkeypatch, lambda x: replace(x.test, labels=rng.integers(10, size=len(x.test))))
    scrambled_run = run(*METHODS[method])
    assert choices(scrambled_run) == choices(honest)
    assert scrambled_run.results["auroc"] != honest.results["auroc"]


@pytest.mark.parametrize("method", METHODS)
def test_scoring_less_often_changes_no_weight(reference, finished, method):
    seldom = finished(*METHODS[method], "eval_every=9")
    assert "val_accuracy" not in seldom.metrics[-2]
    assert seldom.results["state_sha256"] == reference(method).results["state_sha256"]


def test_retraining_takes_the_last_rounds_genotype_and_all_the_training_images(run):
    with models_met() as tasks:
        run = run(*SMALL_SEARCH)
    search = Checkpoints(run.folder / "checkpoint" / "search").load().latest
    genotype = derive(search.shared["architecture.alpha"].softmax(-1).numpy(), CANDIDATES)
    assert genotype_text.load(str(run.folder)) == genotype
    assert genotype_text.from_json(run.results) == genotype

    network = DerivedNetwork(NetworkSpec(1, (8, 8), 10), 4, 1, genotype)
    last, shared = [pair for pair in tasks if isinstance(pair[0], Train)][-1]
    assert set(shared) == set(network.state_dict())
    assert run.results["parameters"] == sum(each.numel() for each in network.parameters())

    assert type(last.blueprint.build()) is Learner
    images = sum(client["train"] for client in run.results["clients"])
    passes = run.times["retrain", 1]["macs"] / run.results["macs"]
    scored = sum(client["val"] + client["test"] for client in run.results["clients"])
    assert passes == 3 * images + scored  # a step costs three forward passes


def test_the_stored_model_scores_what_the_results_say(run):
    overrides = "mode=retrain", "genotype=FedNAS_V1", "retrain.rounds=4", "retrain.drop_path=0.1"
    stored = run(*overrides, "dataset.limit=200", "retrain.lr=0.3", "eval_every=2")
    selected = Checkpoints(stored.folder / "checkpoint" / "retrain").load_final().selected.snapshot
    network = DerivedNetwork(NetworkSpec(1, (8, 8), 10), 4, 1, genotype_text.load("FedNAS_V1"))
    network.load_state_dict(dict(selected.shared))
    federation = support.federation("dataset.limit=200")
    rows = np.concatenate([client.test.rows for client in federation.clients])
    labels = np.concatenate([client.test.labels for client in federation.clients])
    with torch.no_grad():
        logits = network.eval()(torch.tensor(federation.images.pixels.open()[rows]) / 127.5 - 1)
    assert stored.results["selected_round"] == selected.round
    assert stored.results["test_accuracy"] == np.mean(logits.argmax(1).numpy() == labels)
    chances = F.softmax(logits.double(), 1).numpy()
    sites = np.repeat(range(3), [len(client.test) for client in federation.clients])
    by_site = [
        np.mean([roc_auc_score(own == label, scores[:, label]) for label in np.unique(own)])
        for own, scores in ((labels[sites == site], chances[sites == site]) for site in range(3))
    ]
    assert stored.results["auroc"] == pytest.approx(np.mean(np.take(by_site, sites)))


def test_fedavg_learns_the_digits(run):
    stored = run("baseline=fedavg", "dataset.limit=600", "rounds=10", "eval_every=10")
    assert stored.results["test_accuracy"] > 0.7


def test_the_folder_holds_what_scripts_rely_on(reference):
    run = reference("search and retraining")
    results = json.loads((run.folder / "results.json").read_text(encoding="utf-8"))
    assert (results["format"], results["status"], results["rounds"]) == (4, "finished", 2)
    assert [(row["phase"], row["round"]) for row in run.metrics] == [
        (phase, round) for phase in ("search", "retrain") for round in (1, 2)
    ]
    selected = run.metrics[1 + results["selected_round"]]
    assert all(results[name] == selected[name] for name in ("val_accuracy", "test_accuracy"))
    assert results["bytes_up"] == sum(row["bytes_up"] for row in run.metrics)
    assert results["seconds"] > 0
    assert results["versions"]["torch"] == torch.__version__
    ids, classes, counts = run.partition
    held = {each["id"]: each["train"] + each["val"] + each["test"] for each in results["clients"]}
    assert dict(zip(ids, counts.sum(1), strict=True)) == held
    assert dict(zip(classes, counts.sum(0), strict=True)) == dict.fromkeys("0123456789", 6)


def test_a_personalized_search_gives_each_client_a_score_and_a_genotype(reference):
    results = reference("personalized search").results
    assert results["model"] == "supernet"
    own = [client["test_accuracy"] for client in results["clients"]]
    assert results["test_accuracy"] == pytest.approx(np.mean(own))
    assert all(genotype_text.from_json(client) for client in results["clients"])


def test_a_search_that_collapses_or_stands_still_gives_a_warning(run):
    with warnings_given() as warnings:
        overrides = "search.candidates=[none,skip_connect]", "alpha_lr=1e-6", "mode=personalized"
        results = run(*overrides, "rounds=1", "model.cells=3").results
    assert results["warnings"] == warnings
    assert "collapsed" in warnings[-2]
    assert "hardly moved" in warnings[-1]


def test_a_faulty_client_is_named_and_the_run_goes_on(run, monkeypatch):
    train = Learner.train_round

    def faulty(learner, visit):
        result = train(learner, visit)
        return (
            result._replace(loss=np.inf) if (visit.feed.client, visit.round) == (2, 1) else result
        )

    monkeypatch.setattr(Learner, "train_round", faulty)
    with warnings_given() as warnings:
        stored = run(*FEDAVG)
    assert warnings == ["Round 1 left out '2': its update is not finite."]
    assert [row.get("left_out") for row in stored.metrics] == ['["2"]', None]
    assert (stored.results["status"], stored.results["updates_left_out"]) == ("finished", 1)


@pytest.mark.parametrize("method", METHODS)
def test_a_run_that_cannot_go_on_ends_as_diverged_with_its_results(run, method):
    overrides = *METHODS[method], "lr=1e30", "clip=null", "local_epochs=3", "batch_size=8"
    overrides += ("clients_per_round=null",)
    stored = run(*overrides)
    assert (stored.results["status"], stored.results["test_accuracy"]) == ("diverged", None)
    assert list(stored.results["phases"]) == [stored.metrics[0]["phase"]]
    assert run(*overrides, "rounds=9").results["status"] == "diverged"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, r"ZeroDivisionError: division by zero \(at .*test_experiment\.py, line"),
        (lambda: torch.empty(2**60), "not enough memory. Lower batch_size"),
        (lambda: np.empty(2**58), "not enough memory. Lower batch_size"),
    ],
)
def test_a_clients_error_names_the_client_and_the_cause(run, monkeypatch, fault, message):
    monkeypatch.setattr(SearchLearner, "training_step", lambda *_: fault())
    with pytest.raises(ClientError, match=rf"Client '\d' failed in round 1.*{message}"):
        run(*SMALL_SEARCH)


def test_a_run_in_which_no_client_answered_fails_and_can_be_extended(run, tmp_path, capsys):
    absent = *FEDAVG, "client_dropout=0.9", "clients_per_round=1", "eval_every=99"
    assert main(support.tiny(*absent, f"out={tmp_path / 'run'}")) == 1
    assert "before any client answered" in capsys.readouterr().err
    stored = run(*absent)
    assert (stored.results["status"], stored.results["test_accuracy"]) == ("unanswered", None)
    assert main(["export", str(stored.folder)]) == main(["resume", str(stored.folder)]) == 1
    assert main(["resume", str(stored.folder), "rounds=30"]) == 0
    extended, long = (run(*absent, "rounds=30", out=out).results for out in ("run", "long"))
    assert (extended["status"], extended["state_sha256"]) == ("finished", long["state_sha256"])


def test_an_unanswered_search_leads_to_no_retraining(run):
    results = run(*SMALL_SEARCH, "client_dropout=0.9", "clients_per_round=1").results
    assert (results["status"], results["genotype"]) == ("unanswered", None)
    assert list(results["phases"]) == ["search"]


def test_max_seconds_ends_a_search_and_its_retraining(run):
    phases = run(*SMALL_SEARCH, "max_seconds=1e-9").results["phases"].values()
    assert [(each["rounds"], each["ended_by"]) for each in phases] == [(1, "max_seconds")] * 2
