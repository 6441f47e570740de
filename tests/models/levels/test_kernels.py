"""The kernels by themselves: their threads, and their released forms."""

import numpy as np
import torch
from torch.nn import functional as F

from fednas.models.levels.fused import convolutions, threads
from fednas.models.levels.fused.maps import pack, unpack
from fednas.models.levels.fused.stencils import window


def count_visits(part, parts, visits):
    for unit in threads.share(part, parts, len(visits)):
        visits[unit] += 1


def test_every_unit_is_done_once_however_many_helpers_come():
    kernel, visits = threads.Threaded(count_visits), np.zeros(100_003, np.int64)
    for call in range(300):
        kernel(visits, threads=1 + call % 4)
        assert visits.min() == visits.max() == call + 1


def test_helpers_go_back_to_sleep():
    threads._recruit(2)
    assert [helper.result(timeout=120) for helper in threads._helpers[:2]] == [None, None]


def test_the_released_convolution_kernels_match_torch():
    torch.manual_seed(0)
    shapes = (16, 3, 9, 7), (3, 1, 3, 3), (5, 3, 1, 1)
    inputs = x, depthwise, pointwise = [torch.randn(s).double().requires_grad_() for s in shapes]
    expected = F.conv2d(F.conv2d(x.relu(), depthwise, None, 2, 1, groups=3), pointwise)
    dz = torch.randn_like(expected)
    size, forward, backward, _ = window((9, 7), range(-1, 2), 2, np.dtype(float))
    packed, mixer = pack(x.detach()).numpy(), pointwise.detach().flatten(1).numpy()
    reading = packed, np.ones((3, 2, 8)), np.zeros((3, 2, 8)), forward
    taps, z, unused = depthwise.detach().flatten(1).numpy(), pack(0 * dz).numpy(), np.zeros(0)
    dx, lanes = np.zeros_like(packed), [np.zeros((3, 9, 8)), np.zeros((5, 3, 8))]

    convolutions.forward(*reading, taps, mixer, unused, z, np.zeros((5, 2, 2, 8)))
    convolutions.backward(
        *reading, backward, taps, mixer.T.copy(), *[unused] * 3, pack(dz).numpy(), dx, False, *lanes
    )

    torch.testing.assert_close(unpack(torch.from_numpy(z), 16, size), expected)
    found = unpack(torch.from_numpy(dx), 16, (9, 7)), *(torch.tensor(each.sum(2)) for each in lanes)
    for ours, theirs in zip(found, torch.autograd.grad(expected, inputs, dz), strict=True):
        torch.testing.assert_close(ours.view(theirs.shape), theirs)
