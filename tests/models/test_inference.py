import pytest
import torch
from torch import nn

from fednas.models.adapters import add_adapters
from fednas.models.backbone import Backbone
from fednas.models.inference import for_inference
from fednas.models.spec import NetworkSpec


def tuned_backbone(architecture):
    """A backbone in float64, whose norms and adapters all change its features."""
    torch.manual_seed(0)
    genotype = {"architecture": architecture, "exit": "last"}
    backbone = Backbone(NetworkSpec(3, (32, 32), 2), genotype)
    add_adapters(backbone)
    for tensor in backbone.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(0.05 * torch.randn_like(tensor))
    return backbone.double()


def has_batch_norm(network):
    return any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules())


@pytest.mark.parametrize("architecture", ["test_resnet", "test_efficientnet", "test_vit"])
def test_the_copy_gives_the_same_features_without_norms_or_adapters(architecture):
    backbone = tuned_backbone(architecture)
    images = torch.randn(4, 3, 32, 32, dtype=torch.float64)
    expected = backbone.exits(images)

    copy = for_inference(backbone, images[:1])

    assert not has_batch_norm(copy)
    assert not any("lora" in name for name in copy.state_dict())
    torch.testing.assert_close(copy.exits(images), expected, rtol=0, atol=1e-6)
    torch.testing.assert_close(backbone.exits(images), expected, rtol=0, atol=0)


class AroundItsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        nn.init.constant_(self.norm.bias, 1)

    def exits(self, images):
        maps = self.convolution(images)
        return [maps + self.norm(maps)]


def test_a_convolution_whose_output_is_used_twice_keeps_its_norm():
    network, images = AroundItsNorm().eval(), torch.randn(2, 3, 8, 8)
    copy = for_inference(network, images[:1])
    assert has_batch_norm(copy)
    torch.testing.assert_close(copy.exits(images), network.exits(images))
