import json

import pytest

import fednas
from fednas.cli import main
from fednas.learners.supervised import Learner
from fednas.store import sanity
from tests import support

ADAPTS_BADLY = (
    *("baseline=fedavg", f"baseline._target_={__name__}.Forgetting", "mode=personalized"),
    *("dataset.limit=240", "partition=iid", "local_epochs=4", "eval_every=2"),
)


class Forgetting(Learner):
    def personalize(self, visit):
        self.receive(visit)
        if visit.feed.client == 1:
            self.network[-1].weight.data.neg_()


def test_a_client_that_adaptation_harms_is_named_in_the_results_the_summary_and_its_export(
    tmp_path, capsys
):
    assert main(support.tiny(*ADAPTS_BADLY, f"out={tmp_path}")) == 0
    trivial, harmed = json.loads((tmp_path / "results.json").read_bytes())["warnings"]
    assert trivial.endswith("their commonest class: '1'.")
    assert "these clients much worse: '1' (from " in harmed
    assert harmed in capsys.readouterr().out
    for client, said in (("0", 0), ("1", 2)):
        assert main(["export", str(tmp_path), "--client", client, "--trust"]) == 0
        assert capsys.readouterr().err.count("Warning") == said
        assert len(fednas.load_model(tmp_path / f"export/client-{client}").card.warnings) == said


def test_keep_better_gives_that_client_the_global_model(run):
    stored = run(*ADAPTS_BADLY, "keep_better=true")
    clients = stored.results["clients"]
    assert [client["kept_global"] for client in clients] == [False, True, False]
    assert clients[1]["test_accuracy"] == clients[1]["unadapted_test_accuracy"] > 0.4
    assert stored.results["warnings"] == []
    own, shared = (fednas.load_model(stored, each, trust=True).network for each in ("1", None))
    assert own[-1].weight.equal(shared[-1].weight)


@pytest.mark.parametrize(
    ("accuracy", "balanced", "select", "warned"),
    [
        (0.8, 0.5, "accuracy", True),
        (0.7, 0.9, "accuracy", True),
        (0.81, 0.5, "accuracy", False),
        (0.8, 0.5, "balanced_accuracy", True),
        (0.7, 0.9, "balanced_accuracy", False),
    ],
)
def test_a_model_no_better_than_the_commonest_class(accuracy, balanced, select, warned):
    results = {"test_accuracy": accuracy, "test_balanced_accuracy": balanced, "selected_by": select}
    results |= {"majority_accuracy": 0.8, "clients": [{"id": "a"}]}
    assert len([*sanity.run_warnings(results), *sanity.model_warnings(results, None)]) == 2 * warned


@pytest.mark.parametrize(("images", "after", "warned"), [(100, 0.3, 1), (100, 0.5, 0), (5, 0.2, 0)])
def test_a_fall_counts_if_it_is_large_and_of_several_images(images, after, warned):
    client = {"test": images, "unadapted_test_accuracy": 0.6, "test_accuracy": after}
    assert len(list(sanity.model_warnings({"clients": [client]}, 0))) == warned
