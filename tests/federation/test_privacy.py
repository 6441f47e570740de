import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fednas.data.images import Shard
from fednas.data.splits import Client
from fednas.federation.privacy import PrivateServer
from fednas.federation.tasks import Update
from fednas.tensors import Tensors


def tensors(w, alpha=None, beta=None):
    named = {"supernet.w": w, "architecture.alpha": alpha, "architecture.beta": beta}
    return Tensors.of(
        {n: torch.tensor(v, dtype=torch.float64) for n, v in named.items() if v is not None}
    )


def server(clients_per_round=1, noise=0.0, clip=5.0, stage="search"):
    return PrivateServer(0, clients_per_round, noise, clip, alpha_share=0.6, stage=stage)


def update(shared, images=1):
    return Update(0, images, shared, None, 0.0)


def test_w_and_alpha_are_clipped_to_their_shares_and_averaged_over_a_fixed_denominator():
    previous = tensors([1, 1], [0], [0])
    large, small = tensors([31, 41], [-30], [40]), tensors([2, 1], [0.5], [0])
    updates = [update(large, images=1000), update(small, images=1)]
    result = server(clients_per_round=4).aggregate(previous, updates, 1)
    # S = 5 splits into 4 for w, and 3 for α and β together.
    assert result["supernet.w"].tolist() == pytest.approx([1 + (2.4 + 1) / 4, 1 + 3.2 / 4])
    assert result["architecture.alpha"].item() == pytest.approx((-1.8 + 0.5) / 4)
    assert result["architecture.beta"].item() == pytest.approx(2.4 / 4)


def test_without_alpha_the_weights_have_the_whole_norm():
    result = server().aggregate(tensors([0, 0]), [update(tensors([30, 40]))], 1)
    assert result["supernet.w"].tolist() == pytest.approx([3, 4])


@given(st.lists(st.lists(st.floats(-1e30, 1e30), min_size=5, max_size=5), min_size=1, max_size=4))
def test_no_client_moves_the_sum_by_more_than_the_clipping_bound(rows):
    previous, noisy = tensors([1, 2, 3], [4, 5]), server(noise=1.0)
    updates = [update(tensors(row[:3], row[3:])) for row in rows]
    everyone, others = (noisy.aggregate(previous, each, 1) for each in (updates, updates[1:]))
    assert (everyone.flat - others.flat).norm() <= 5 * (1 + 1e-12)


def test_an_empty_round_gets_noise_of_the_stated_deviation():
    previous = tensors(np.ones(40_000), np.ones(40_000))
    result = server(clients_per_round=4, noise=0.8).aggregate(previous, [], 1)
    for name in result:
        assert (result[name] - 1).std().item() == pytest.approx(0.8 * 5 / 4, rel=0.02)
        assert (result[name] - 1).mean().item() == pytest.approx(0, abs=0.02)


def test_noise_is_independent_across_rounds_and_stages():
    previous = tensors(np.zeros(10_000))
    draws = [
        server(noise=1.0, stage=stage).aggregate(previous, [], round).flat
        for stage, round in (("search", 1), ("search", 2), ("retrain-after-2", 1))
    ]
    assert np.abs(np.corrcoef(draws) - np.eye(3)).max() < 0.04


def test_each_client_joins_independently_at_the_rate():
    nothing = Shard.empty()
    clients = [Client(index, str(index), nothing, nothing, nothing) for index in range(20)]
    rounds = [server(clients_per_round=5).sample(clients, round) for round in range(3000)]
    sizes = np.array([len(each) for each in rounds])
    assert sizes.mean() == pytest.approx(20 * 0.25, rel=0.03)
    assert sizes.var() == pytest.approx(20 * 0.25 * 0.75, rel=0.1)
    joined = np.bincount([client.index for each in rounds for client in each]) / 3000
    assert joined == pytest.approx(0.25, abs=0.03)
