import pickle

import pytest
import torch
from torch import nn

from fednas.tensors import LARGE_TENSOR, Layout, Port, Tensors

MIXED = {
    "weight": torch.arange(6.0).reshape(2, 3).T,
    "count": torch.tensor(2**24),
    "bias": torch.tensor([0.25]),
    "mask": torch.tensor([True, False]),
}


def assert_same(tensors, expected):
    torch.testing.assert_close(dict(tensors), expected, rtol=0, atol=0)


def test_values_shapes_and_types_survive():
    tensors = Tensors.of(MIXED)
    assert_same(tensors, MIXED)
    assert_same(pickle.loads(pickle.dumps(tensors)), MIXED)
    assert_same({name: torch.tensor(array) for name, array in tensors.arrays().items()}, MIXED)
    assert tensors.layout.nbytes == 24 + 8 + 4 + 2


def test_the_checksum_follows_names_shapes_and_values_but_not_order():
    checksum = Tensors.of(MIXED).sha256()
    assert Tensors.of(dict(reversed(MIXED.items()))).sha256() == checksum
    for change in ({"bias": torch.tensor([0.5])}, {"bias": torch.tensor(0.25)}):
        assert Tensors.of(MIXED | change).sha256() != checksum
    assert Tensors.of({"a": torch.ones(1)}).sha256() != Tensors.of({"b": torch.ones(1)}).sha256()


def test_a_part_can_be_selected():
    part = {name: MIXED[name] for name in ("weight", "bias")}
    assert_same(Tensors.of(MIXED).select(Layout.of(part)), part)


def test_huge_values_are_finite_though_their_sum_is_not():
    values = [3e38, 3e38], [3e38, torch.inf], [torch.inf, -torch.inf], [0, torch.nan]
    found = [Tensors.of({"w": torch.tensor(each)}).is_finite() for each in values]
    assert found == [True, False, False, False]


@pytest.mark.parametrize("width", [2, 2 * LARGE_TENSOR])
def test_a_dump_shares_no_memory_with_the_network(width):
    network = nn.BatchNorm1d(width)
    port = Port(network.state_dict())
    start = port.dump()
    checksum = start.sha256()
    port.load(start)
    network(torch.randn(4, width))
    assert port.dump()["num_batches_tracked"] == 1
    assert start.sha256() == checksum
    port.load(start)
    assert_same(start, dict(nn.BatchNorm1d(width).state_dict()))
    assert network.num_batches_tracked == 0


def test_another_networks_tensors_are_refused():
    with pytest.raises(ValueError, match="another network"):
        Port(nn.Linear(2, 3).state_dict()).load(Tensors.of(nn.Linear(3, 2).state_dict()))
