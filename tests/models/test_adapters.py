from copy import deepcopy

import torch
from torch import nn

from fednas.models.adapters import add_adapters, merge_adapters


def test_merged_tensors_make_a_plain_network_compute_what_the_adapted_one_does():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 5), nn.Linear(5, 2))
    adapted, images = deepcopy(plain.double()), torch.randn(3, 3, 4, 4).double()
    add_adapters(adapted)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight)
    assert not torch.allclose(plain(images), adapted(images))

    plain.load_state_dict(merge_adapters(adapted.state_dict()))

    torch.testing.assert_close(plain(images), adapted(images), rtol=0, atol=1e-12)
