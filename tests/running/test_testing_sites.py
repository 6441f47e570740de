"""A site that has only test images is scored with the common model, and gets it."""

import shutil

import numpy as np
import pytest

import fednas
from fednas.report.comparison import compare
from fednas.report.sites import networks_table
from tests import support
from tests.runs import SMALL_SEARCH
from tests.study.studies import write_scans

PERSONAL = "mode=personalized", "rounds=1"
FEDAVG = *PERSONAL, "baseline=fedavg", "model=resnet8"

pytestmark = pytest.mark.usefixtures("quick_backbones")


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    """East comes first in the order of sites, and lacks a class."""
    root = tmp_path_factory.mktemp("hospitals")
    write_scans(root, {"north/train": "abc", "south/train": "abc", "east/test": "bc"}, images=45)
    return root


@pytest.fixture
def run(hospitals, tmp_path):
    def run(*overrides, out="run", root=hospitals):
        reader = [] if "experiment=sites" in overrides else ["dataset=folder"]
        data = f"dataset.root={root}", "dataset.image_size=8", "dataset.augment.shift=1"
        own = "dataset.limit=null", "partition.clients=null"
        return support.run(tmp_path / out, *reader, *data, *overrides, *own)

    return run


def assert_has_the_common_model(stored, hospitals):
    images = sorted(hospitals.glob("east/test/*/*.png"))
    own, common = fednas.load_model(stored.folder, "east"), fednas.load_model(stored.folder)
    np.testing.assert_allclose(own.probabilities(images), common.probabilities(images), atol=1e-6)
    assert_scored(stored, hospitals)


def assert_scored(stored, hospitals):
    images = sorted(hospitals.glob("east/test/*/*.png"))
    predicted = fednas.load_model(stored.folder, "east").predict(images)
    accuracy = np.mean(np.array(predicted) == [path.parent.name for path in images])
    east, *others = stored.results["clients"]
    assert (east["train"], east["val"], east["test"]) == (0, 0, 45)
    assert east["test_accuracy"] == stored.results["unseen_test_accuracy"] == accuracy
    assert stored.results["test_accuracy"] == np.mean([x["test_accuracy"] for x in others])


def test_it_gets_the_global_model_of_a_personalized_method(run, hospitals):
    stored = run(*FEDAVG, "baseline=ditto", "secure_aggregation=true")
    assert_has_the_common_model(stored, hospitals)
    assert networks_table(compare([stored])[0]).records[0]["note"] == "only tests"
    shutil.rmtree(stored.folder / "sites")
    assert_has_the_common_model(stored, hospitals)


def test_it_gets_the_supernet_and_then_a_network_that_others_retrain(run, hospitals):
    search = *SMALL_SEARCH, "model.channels=2", "rounds=1", "retrain.rounds=1"
    searched = run(*search, "mode=personalized", out="search")
    assert_has_the_common_model(searched, hospitals)
    retrained = run(*search, "mode=transfer", f"genotype={searched.folder}")
    assert_scored(retrained, hospitals)
    east, *others = retrained.results["clients"]
    assert east["genotype"] in [client["genotype"] for client in others]


def test_it_gets_the_frozen_network_where_the_tuning_stays_at_a_lone_site(
    run, hospitals, backbones
):
    _, _, size, weights, *space = backbones
    lone = "search.budgets={south:2.3MMAC}", "secure_aggregation=true", "search.pick=largest"
    stored = run("experiment=sites", size, weights, *space, *lone, *PERSONAL, "tuning=lora")
    east, north, south = (client["genotype"] for client in stored.results["clients"])
    assert east == south != north  # north's has no common head
    assert_scored(stored, hospitals)


@pytest.mark.parametrize("method", ["baseline=local", "keep_local=[head]"])
def test_without_a_whole_common_model_it_gets_no_score(run, method):
    results = run(*FEDAVG, method).results
    assert results["clients"][0]["unserved"]
    assert "unseen_test_accuracy" not in results
    assert any("get no model: 'east'" in warning for warning in results["warnings"])


def test_a_share_of_unseen_clients_is_drawn_among_those_that_can_train(run):
    clients = run(*FEDAVG, "unseen_clients=0.4").results["clients"]
    assert sorted(client["train"] > 0 for client in clients if client.get("unseen")) == [
        False,
        True,
    ]


def test_a_run_that_read_its_data_by_the_third_releases_rules_still_leaves_it_out(run):
    clients = run(*FEDAVG, "dataset.decoding=3").results["clients"]
    assert [client["id"] for client in clients] == ["north", "south"]
