"""A different architecture on each client, trained together by weight sharing."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from fednas.errors import FedNASError
from fednas.federation.channel import Channel
from fednas.federation.stage import StageResult
from fednas.learners.supervised import Learner
from fednas.models.derived import DerivedNetwork
from fednas.models.size import count_parameters
from fednas.models.spec import NetworkSpec
from fednas.planning.plan import Plan
from fednas.planning.simulation import Simulation
from fednas.seeding import CPU
from fednas.spaces import genotype_text
from fednas.spaces.genotype import derive
from tests import support
from tests.runs import SMALL_SEARCH

DIGITS = NetworkSpec(1, (8, 8), 10)


@pytest.fixture
def searched(finished):
    return finished(*SMALL_SEARCH, "mode=personalized")


@pytest.fixture
def run(run):
    return lambda *overrides, **out: run(*SMALL_SEARCH, *overrides, **out)


def genotypes(run):
    return [genotype_text.from_json(client) for client in run.results["clients"]]


def test_each_client_trains_and_sends_only_its_own_network(run, finished, searched):
    shared = run("mode=transfer", f"genotype={searched.folder}")
    assert genotypes(shared) == genotypes(searched)
    assert len(set(genotypes(shared))) > 1
    networks = [DerivedNetwork(DIGITS, 4, 1, genotype) for genotype in genotypes(shared)]
    sizes = [client["parameters"] for client in shared.results["clients"]]
    assert sizes == list(map(count_parameters, networks))
    own_bytes = sum(t.nbytes for network in networks for t in network.state_dict().values())
    for way, json_bytes in (("bytes_up", 200), ("bytes_down", 2000)):  # in each of six messages
        assert abs(shared.results[way] - 2 * own_bytes) < 6 * json_bytes

    from_scratch = finished(*SMALL_SEARCH, "mode=transfer")
    assert from_scratch.results["state_sha256"] == shared.results["state_sha256"]
    assert list(from_scratch.results["phases"]) == ["search", "retrain"]


def test_training_alone_sends_nothing_and_keeps_a_model_on_each_client(run, searched):
    alone = run("mode=transfer", f"genotype={searched.folder}", "retrain.share_weights=false")
    assert alone.results["bytes_up"] < 6 * 300  # a loss and a checksum each
    for index, genotype in enumerate(genotypes(searched)):
        (path,) = alone.folder.glob(f"sites/{index}/retrain/personal-2-*")
        assert set(load_file(path)) == set(DerivedNetwork(DIGITS, 4, 1, genotype).state_dict())


def test_with_equal_genotypes_it_is_fedavg_bit_for_bit(run):
    common = ("genotype=DARTS_V2", "clients_per_round=2")
    transfer = run("mode=transfer", *common).results
    fedavg = run("mode=personalized", "baseline=fedavg", "model=derived", *common, out="b").results
    assert transfer["state_sha256"] == fedavg["state_sha256"]
    assert transfer["test_accuracy"] == fedavg["test_accuracy"]


def test_each_tensor_is_averaged_over_the_clients_that_hold_it(tmp_path, monkeypatch):
    sites = Simulation(support.settings("mode=transfer", "clients_per_round=2"))
    rng, train, updates = np.random.default_rng(0), Learner.train_round, []
    given = StageResult([derive(rng.random((2, 14, 8))) for _ in range(3)])
    stage = Plan(sites.settings, sites.roster).recipe.steps[-1](given)
    before = stage.initial_state()
    for blueprint in stage.blueprints:  # all start from the store's values
        initial = blueprint.build().initial_shared()
        assert before.latest.shared.select(initial.layout).flat.equal(initial.flat)

    def watched(learner, visit):
        outcome = train(learner, visit)
        updates.append((outcome.shared, sites.roster.clients[visit.feed.client].train))
        return outcome

    monkeypatch.setattr(Learner, "train_round", watched)
    with sites.start(tmp_path, CPU, 2, 0) as execute:
        after, _ = stage.round(before, Channel(execute, sites.roster))
    holders_seen = set()
    for name, value in after.shared.items():
        held = [(tensors[name], images) for tensors, images in updates if name in tensors]
        holders_seen.add(len(held))
        if not held:
            assert value.equal(before.latest.shared[name])
        elif value.is_floating_point():
            values, images = zip(*held, strict=True)
            np.testing.assert_allclose(value, np.average(values, 0, images), rtol=1e-6, atol=1e-9)
    assert holders_seen == {0, 1, 2}


def test_a_genotype_retrains_on_other_data(run, searched, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(40, 12, 12), dtype=np.uint8)
    np.savez(path := tmp_path / "other.npz", images=images, labels=np.arange(40) % 2)
    other = "dataset=npz", f"dataset.root={path}", "dataset.image_size=12", "partition=iid"
    other += (f"genotype={searched.folder}",)
    assert genotypes(run("mode=transfer", *other)) == genotypes(searched)
    retrained = run("mode=retrain", *other, out="global").results
    assert retrained["genotype"] == searched.results["genotype"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", "seen some of this run's test images"),
        ("partition.clients=4", "no genotype for client '3'"),
        ("baseline=fedavg", "Remove baseline=fedavg"),
    ],
)
def test_another_runs_clients_are_refused(run, searched, override, message):
    with pytest.raises(FedNASError, match=message):
        run("mode=transfer", f"genotype={searched.folder}", override)
