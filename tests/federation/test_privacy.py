import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest

from fednas.federation.privacy import PrivateServer, secure_uniform
from fednas.site.training import Train
from fednas.tensors import Tensors
from tests.federation.bench import SMALL_NETWORK, Bench, crossings, total_of, with_arrays
from tests.runs import outcome

PRIVATE = *SMALL_NETWORK, "privacy=dp", "privacy.noise=2"


def tensors(w, alpha=None, beta=None):
    named = {"supernet.w": w, "architecture.alpha": alpha, "architecture.beta": beta}
    return Tensors.of(
        {n: torch.tensor(v, dtype=torch.float64) for n, v in named.items() if v is not None}
    )


def server(clients_per_round=1, noise=0.0, clip=5.0, stage="search", repeatable=True):
    return PrivateServer(0, clients_per_round, noise, clip, 0.6, stage, repeatable)


def aggregate(server, previous, updates, round):
    changes = [(1, server.clipping.clipped_change(previous, update)) for update in updates]
    total = total_of(previous.layout, changes)
    return previous.with_values(server.average(previous.flat, total, True, round))


def test_w_and_alpha_are_clipped_to_their_shares_and_averaged_over_a_fixed_denominator():
    previous = tensors([1, 1], [0], [0])
    large, small = tensors([31, 41], [-30], [40]), tensors([2, 1], [0.5], [0])
    updates = [large, small]
    result = aggregate(server(clients_per_round=4), previous, updates, 1)
    # S = 5 splits into 4 for w, and 3 for α and β together.
    assert result["supernet.w"].tolist() == pytest.approx([1 + (2.4 + 1) / 4, 1 + 3.2 / 4])
    assert result["architecture.alpha"].item() == pytest.approx((-1.8 + 0.5) / 4)
    assert result["architecture.beta"].item() == pytest.approx(2.4 / 4)


def test_without_alpha_the_weights_have_the_whole_norm():
    result = aggregate(server(), tensors([0, 0]), [tensors([30, 40])], 1)
    assert result["supernet.w"].tolist() == pytest.approx([3, 4])


@given(st.lists(st.lists(st.floats(-1e30, 1e30), min_size=5, max_size=5), min_size=1, max_size=4))
def test_no_client_moves_the_sum_by_more_than_the_clipping_bound(rows):
    previous, noisy = tensors([1, 2, 3], [4, 5]), server(noise=1.0)
    updates = [tensors(row[:3], row[3:]) for row in rows]
    everyone, others = (aggregate(noisy, previous, each, 1) for each in (updates, updates[1:]))
    assert (everyone.flat - others.flat).norm() <= 5 * (1 + 1e-12)


# Where the system draws, each tolerance is over six deviations.
each_source = pytest.mark.parametrize("repeatable", [True, False])


@each_source
def test_an_empty_round_gets_normal_noise_of_the_stated_deviation(repeatable):
    previous = tensors(np.ones(100_000), np.ones(100_000))
    result = aggregate(
        server(clients_per_round=4, noise=0.8, repeatable=repeatable), previous, [], 1
    )
    for name in result:
        assert (result[name] - 1).std().item() == pytest.approx(0.8 * 5 / 4, rel=0.02)
        assert (result[name] - 1).mean().item() == pytest.approx(0, abs=0.02)
    assert kstest(result.flat - 1, "norm").pvalue > 1e-9


def test_noise_is_independent_across_rounds_and_stages():
    previous = tensors(np.zeros(10_000))
    draws = [
        aggregate(server(noise=1.0, stage=stage), previous, [], round).flat
        for stage, round in (("search", 1), ("search", 2), ("retrain-after-2", 1))
    ]
    assert np.abs(np.corrcoef(draws) - np.eye(3)).max() < 0.04


@each_source
def test_each_client_joins_independently_at_the_rate(repeatable):
    sampler = server(clients_per_round=5, repeatable=repeatable)
    rounds = [sampler.sample(range(20), round) for round in range(8000)]
    sizes = np.array([len(each) for each in rounds])
    assert sizes.mean() == pytest.approx(20 * 0.25, rel=0.03)
    assert sizes.var() == pytest.approx(20 * 0.25 * 0.75, rel=0.1)
    joined = np.bincount([client for each in rounds for client in each]) / 8000
    assert joined == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("byte", [b"\x00", b"\xff"])
def test_no_draw_of_the_systems_gives_infinite_noise(monkeypatch, byte):
    monkeypatch.setattr("os.urandom", lambda count: byte * count)
    assert 0 < secure_uniform(1)[0] < 1


def test_the_seed_tells_neither_the_noise_nor_who_took_part(tmp_path):
    crowd = "dataset.limit=600", "partition=iid", "partition.clients=50", "clients_per_round=25"

    def silent_round():
        bench = Bench(tmp_path, "baseline=fedavg", *PRIVATE[-2:], *crowd, "privacy.clip=0.5")
        start, line = bench.stage.initial_state(), bench.line()
        line.execute = lambda envelopes: (None for _ in envelopes)
        after, _ = bench.stage.round(start, line)
        return line.absent, after.shared.flat - start.latest.shared.flat

    (asked, noise), (others, other_noise) = silent_round(), silent_round()
    assert asked != others
    assert abs(np.corrcoef(noise, other_noise)[0, 1]) < 0.03
    assert noise.std().item() == pytest.approx(2 * 0.5 / 25, rel=0.02)


def test_only_a_repeatable_run_repeats(run):
    def twice(*overrides):
        for out in "ab":
            with crossings() as crossed:
                done = run(*PRIVATE, *overrides, out=f"{out}{len(overrides)}")
            yield done, [each.task.site for each in crossed if isinstance(each.task, Train)]

    (one, _), (other, _) = twice()
    assert one.results["state_sha256"] != other.results["state_sha256"]
    (one, sites), (other, same) = twice("privacy.repeatable=true", "clients_per_round=2")
    assert (outcome(one), sites) == (outcome(other), same)


def test_noise_leaves_frozen_tensors_alone(tmp_path):
    bench = Bench(tmp_path, *PRIVATE, "freeze_backbone=true", "rounds=1")
    start, end = bench.stage.initial_state().latest.shared, bench.states()[-1].latest.shared
    moved = [name for name in start if not start[name].equal(end[name])]
    assert moved == ["head.bias", "head.weight"]


def test_the_server_clips_an_update_that_a_site_has_not(tmp_path):
    tiny_noise = "privacy=dp", "privacy.noise=0.001", "privacy.clip=0.5"
    bench = Bench(tmp_path, *SMALL_NETWORK, *tiny_noise)
    start = bench.stage.initial_state()

    def one_huge_update(task, answer):
        return with_arrays(answer, lambda flat: flat + 1000) if task.site == 0 else None

    after, _ = bench.stage.round(start, bench.line(one_huge_update))
    change = after.shared.flat - start.latest.shared.flat
    assert change.norm().item() == pytest.approx(0.5 / 3, rel=0.01)
