import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from fednas.models.levels.termwise import Termwise, shuffle_channels
from fednas.models.operations import make_operation
from fednas.models.pooling import window_means

SIDES = st.integers(1, 30)


@given(SIDES, SIDES, SIDES, SIDES)
def test_window_means_are_adaptive_pooling(height, width, rows, columns):
    x = torch.arange(2.0 * height * width, dtype=torch.float64).sin().view(1, 2, height, width)
    expected = F.adaptive_avg_pool2d(x, (rows, columns))
    torch.testing.assert_close(window_means(x, (rows, columns)), expected)


@pytest.mark.parametrize("mps", [False, True])
def test_maps_are_channels_last_except_on_mps(monkeypatch, mps):
    monkeypatch.setattr(torch.Tensor, "is_mps", mps)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    x = Termwise().enter(torch.rand(2, 8, 3, 3))
    mixed = shuffle_channels(x[:, :2], x[:, 2:], 4)
    assert torch.equal(mixed, F.channel_shuffle(x, 4))
    assert [each.is_contiguous() for each in (x, mixed)] == [mps] * 2
    assert mixed.is_contiguous(memory_format=torch.channels_last) != mps


@pytest.mark.parametrize("channels", [1, 3])
def test_off_the_cpu_a_padded_pool_never_meets_channels_last(monkeypatch, channels):
    x = torch.empty(2, channels, 5, 6, memory_format=torch.channels_last).normal_()
    expected, strides, pool = F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), [], F.avg_pool2d
    monkeypatch.setattr(F, "avg_pool2d", lambda y, *a: strides.append(y.stride()) or pool(y, *a))
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    found = make_operation("avg_pool_3x3", channels, 1, norm=None)(x)
    assert strides == [(channels * 30, 30, 6, 1)]
    assert found.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(found, expected)
