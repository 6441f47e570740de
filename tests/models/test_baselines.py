import pytest
import torch
from torch import nn

from fednas.models.baselines import cnn, densenet201, resnet18
from fednas.models.spec import NetworkSpec

IMAGENET = NetworkSpec(3, (224, 224), 1000)


@pytest.mark.parametrize(
    ("build", "spec", "published"),
    [
        (cnn, NetworkSpec(1, (28, 28), 10), 1_663_370),  # McMahan et al., on MNIST
        (resnet18, IMAGENET, 11_689_512),  # torchvision's
        (resnet18, NetworkSpec(3, (32, 32), 10), 11_173_962),  # the usual CIFAR variant
        (densenet201, IMAGENET, 20_013_928),
    ],
)
def test_parameter_counts_are_the_published_ones(build, spec, published):
    with torch.device("meta"):
        assert sum(each.numel() for each in build(spec).parameters()) == published


@pytest.mark.parametrize("build", [cnn, resnet18, densenet201])
@pytest.mark.parametrize(("channels", "size"), [(1, (8, 8)), (3, (9, 13)), (2, (8, 67))])
def test_any_size_from_8_px_works_in_training(build, channels, size):
    network = build(NetworkSpec(channels, size, 3))
    with torch.no_grad():
        logits = network(torch.randn(2, channels, *size))
    assert logits.shape == (2, 3)
    assert logits.isfinite().all()


@pytest.mark.parametrize("build", [resnet18, densenet201])
def test_group_norm_leaves_no_running_statistics(build):
    with torch.device("meta"):
        network = build(NetworkSpec(3, (32, 32), 10, norm="group"))
    assert not list(network.buffers())
    assert {each.num_groups for each in network.modules() if isinstance(each, nn.GroupNorm)} == {1}
