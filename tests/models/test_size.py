"""Multiply-accumulates of attention, against closed forms."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fednas.models.size import count_macs
from fednas.models.spec import NetworkSpec
from fednas.models.timm_models import timm_network

TOKENS, WIDTH, HIDDEN = 35, 16, 24
SPEC = NetworkSpec(WIDTH, (5, 7), 3)
MIXING = 2 * TOKENS**2 * WIDTH  # QKᵀ, and its product with V
PROJECTIONS = 4 * TOKENS * WIDTH**2


class OnPixels(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, images):
        return self.call(self.layer, images.flatten(2).mT.contiguous())


def attention():
    return nn.MultiheadAttention(WIDTH, 2, batch_first=True)


def encoder():
    return nn.TransformerEncoderLayer(WIDTH, 2, HIDDEN, batch_first=True)


@pytest.mark.parametrize(
    ("layer", "call", "expected"),
    [
        (nn.Identity, lambda _, x: F.scaled_dot_product_attention(*[x[None]] * 3), MIXING),
        (attention, lambda layer, x: layer(x, x, x), MIXING + PROJECTIONS),
        (attention, lambda layer, x: layer(x, x, x, need_weights=False), MIXING + PROJECTIONS),
        (encoder, lambda layer, x: layer(x), MIXING + PROJECTIONS + 2 * TOKENS * WIDTH * HIDDEN),
    ],
    ids=["function", "with weights", "without weights", "encoder"],
)
def test_pytorchs_attention(layer, call, expected):
    assert count_macs(OnPixels(layer(), call), SPEC) == expected
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_vision_transformer():
    spec, patches, width = NetworkSpec(3, (64, 64), 10), 16, 192
    block = 12 * (patches + 1) * width**2 + 2 * (patches + 1) ** 2 * width
    expected = patches * 3 * 16**2 * width + 12 * block + width * 10
    assert count_macs(timm_network(spec, "vit_tiny_patch16_224"), spec) == expected
