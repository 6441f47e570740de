"""Two of timm's tiny architectures, with random weights in a folder."""

import timm
import torch
from safetensors.torch import save_file
from torch import nn

CONVOLUTIONAL, TRANSFORMER = "test_efficientnet.r160_in1k", "test_vit.r160_in1k"
ONE = f"space.architectures=[{CONVOLUTIONAL}]", "space.sizes=[32]", "search.pick=largest"
# For clients 0, 1 and 2. The convolutional one has 2.0 M multiply-accumulates at 32 px and 4.6 M at
# 48, and the transformer 1.3 M and 2.7 M.
BUDGETS = "search.budgets=[5MMAC,3MMAC,1.5MMAC]"


def tiny_search(folder):
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        for name in (CONVOLUTIONAL, TRANSFORMER):
            network = timm.create_model(name)
            for norm in (each for each in network.modules() if isinstance(each, nn.BatchNorm2d)):
                norm.momentum = 1.0
            network(torch.randn(16, 3, 160, 160))  # so that BN keeps its maps from fading
            save_file(network.state_dict(), folder / f"{name}.safetensors")
    return (
        *("experiment=sites", "dataset=digits", "dataset.image_size=16", f"pretrained={folder}"),
        *(f"space.architectures=[{CONVOLUTIONAL},{TRANSFORMER}]", "space.sizes=[32,48]"),
    )
