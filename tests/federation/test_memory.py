"""What is alive at once does not grow with the number of candidates or clients."""

import gc
from weakref import WeakSet

import pytest

from fednas.federation.parts import Part
from fednas.heads.ridge import FeatureSums
from fednas.site.blueprint import Blueprint
from tests.federation.bench import EVOLUTION, Bench


@pytest.fixture
def built(monkeypatch):
    """The networks that are alive, with how many were ever built."""
    alive, build = WeakSet(), Blueprint.new_network
    alive.ever = 0

    def noting(blueprint):
        alive.add(network := build(blueprint))
        alive.ever += 1
        return network

    monkeypatch.setattr(Blueprint, "new_network", noting)
    return alive


def test_evolution_holds_one_candidate_at_a_time(tmp_path, built):
    one_judge = "search.shared_rounds=0", "search.budgets=[1]", "clients_per_round=1"
    many = "search.population=32", "search.fill=0"  # a whole budget gets a quarter of them
    bench, counts = Bench(tmp_path, *EVOLUTION, *one_judge, *many), []

    gc.collect()
    gc.freeze()  # so that each count below visits only what is new

    def count(task, answer):
        gc.collect()
        sums = sum(type(each) is FeatureSums for each in gc.get_objects())
        counts.append((len(built), sums))
        return answer

    (state,) = bench.states(count)
    assert len(state.history[0]["candidates"]) > 7
    assert max(networks for networks, _ in counts) <= 3  # the server's, the site's and its last
    assert max(sums for _, sums in counts) == 0  # they live only while a head is solved


def test_a_round_of_shared_training_builds_only_its_clients_networks(tmp_path, built):
    crowd = "dataset.limit=400", "partition.clients=40", "clients_per_round=2"
    bench = Bench(tmp_path, *EVOLUTION, *crowd)
    start, before = bench.stage.initial_state(), built.ever
    bench.stage.round(start, bench.line())
    assert built.ever - before <= 2 + 2 + 1  # on the server, on the sites, and the server's learner


def test_clients_of_one_network_share_one_payload(tmp_path, monkeypatch):
    made, payload = [], Part.arrays
    monkeypatch.setattr(Part, "arrays", lambda *each: made.append(1) or payload(*each))
    first, *others = Bench(tmp_path, "baseline=fedavg").trainings()
    assert [each.payload is first.payload for each in others] == [True, True]
    assert len(made) == 1
