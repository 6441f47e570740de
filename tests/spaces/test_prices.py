import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fednas.models.derived import DerivedNetwork
from fednas.models.size import count_macs, count_parameters
from fednas.models.space import CELL_KINDS, IDENTITY, OPERATIONS, ZERO
from fednas.models.spec import NetworkSpec
from fednas.spaces.genotype import PUBLISHED, derive
from fednas.spaces.limits import Limits
from fednas.spaces.prices import Prices

CIFAR = NetworkSpec(3, (32, 32), 10)
COSTS = [Prices.of(measure, NetworkSpec(1, (9, 8), 3), 6, 4) for measure in ("parameters", "macs")]


def test_prices_add_up_to_the_published_counts():
    assert Prices.of("parameters", CIFAR, 16, 8)(PUBLISHED["FedNAS_V1"]) == 337_626
    assert Prices.of("parameters", CIFAR, 36, 20)(PUBLISHED["DARTS_V2"]) == 3_349_342


@pytest.mark.parametrize(("size", "cells"), [((8, 8), 1), ((11, 9), 3), ((70, 67), 4)])
def test_prices_add_up_to_the_built_networks_size(size, cells):
    spec = NetworkSpec(3, size, 5)
    genotype = derive(np.random.default_rng(cells).random((2, 14, 8)))
    network = DerivedNetwork(spec, 6, cells, genotype)
    assert Prices.of("parameters", spec, 6, cells)(genotype) == count_parameters(network)
    assert Prices.of("macs", spec, 6, cells)(genotype) == count_macs(network, spec)


def test_expected_cost_is_the_mean_over_drawn_genotypes():
    rng, cost = np.random.default_rng(0), COSTS[1]
    alpha = rng.normal(size=(2, 14, 8))
    drawn = []
    for _ in range(1500):
        picks = (alpha + rng.gumbel(size=alpha.shape))[..., 1:].argmax(-1) + 1
        drawn.append(cost(derive(np.eye(8)[picks] * rng.random((2, 14, 1)))))
    expected = cost.expected(torch.tensor(alpha), OPERATIONS).item()
    assert abs(np.mean(drawn) - expected) < 4 * np.std(drawn) / np.sqrt(len(drawn))


@given(
    seed=st.integers(0, 2**32),
    cost=st.sampled_from(COSTS),
    names=st.sets(st.sampled_from(OPERATIONS)).filter(lambda names: names - {ZERO, IDENTITY}),
    identities=st.none() | st.integers(0, 8),
    slack=st.sampled_from([0, 0.1, 0.5, 0.9, 1]),
)
def test_any_strengths_give_a_genotype_within_any_limits_that_can_be_met(
    seed, cost, names, identities, slack
):
    candidates = [name for name in OPERATIONS if name in names]
    strengths = np.random.default_rng(seed).random((2, 14, len(candidates)), dtype=np.float32)
    cap = Limits(identities=identities)
    free, least = cap.derive(strengths, candidates), cap.least_cost(cost, candidates)
    assert least <= cost(free)

    most = round(least + slack * (cost(free) - least))
    genotype = Limits(cost, most, identities).derive(strengths, candidates)
    assert least <= cost(genotype) <= most
    assert max(map(genotype.identities, CELL_KINDS)) <= (8 if identities is None else identities)
    assert slack < 1 or genotype == free


def test_a_budget_is_used_and_not_only_met():
    cost, rng = COSTS[0], np.random.default_rng(0)
    for _ in range(10):
        strengths = rng.random((2, 14, 8))
        most = (cost.fixed + cost(derive(strengths))) // 2
        genotype = Limits(cost, most).derive(strengths, OPERATIONS)
        assert most - cost.prices.max() < cost(genotype) <= most


def test_the_cap_keeps_the_strongest_identities():
    strengths = np.full((2, 14, 8), 0.1)
    strengths[..., OPERATIONS.index("sep_conv_3x3")] = 0.2
    strengths[..., OPERATIONS.index(IDENTITY)] = np.linspace(0.9, 0.5, 14)
    genotype = Limits(identities=3).derive(strengths, OPERATIONS)
    assert [edge.operation for edge in genotype.normal] == [IDENTITY] * 3 + ["sep_conv_3x3"] * 5
