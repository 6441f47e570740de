import numpy as np
import torch
from torch import nn

from fednas.models.onnx_file import INPUT, to_onnx
from fednas.models.onnx_runtime import session
from fednas.models.quantising import quantise


def test_int8_weights_take_a_third_of_the_bytes_and_move_the_logits_by_a_percent():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 64))
    images = torch.randn(8, 16, 4, 4)
    exact = to_onnx(network, 16, (4, 4))

    small = quantise(exact, images.numpy())

    (logits,) = session(small.SerializeToString()).run(None, {INPUT: images.numpy()})
    expected = network(images).detach().numpy()
    assert 0 < np.linalg.norm(logits - expected) < 0.01 * np.linalg.norm(expected)
    assert small.ByteSize() < exact.ByteSize() / 3
