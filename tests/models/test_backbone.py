"""A backbone's features against timm's own networks, in float64."""

import pytest
import timm
import torch
from torch.nn import functional as F

from fednas.models.backbone import Backbone
from fednas.models.spec import NetworkSpec

SPEC = NetworkSpec(3, (32, 32), 2)
each_exit = pytest.mark.parametrize(("exit", "count"), [("early", 1), ("last", 2)])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_exits_are(expected, theirs, architecture, exit, images):
    """`expected` has each exit's two parts, before they are scaled to a mean square of 1."""
    ours = Backbone(SPEC, {"architecture": architecture, "exit": exit}).double()
    assert not ours.body.load_state_dict(theirs.state_dict(), strict=False).missing_keys
    joined = [torch.cat([F.normalize(x) * x.shape[1] ** 0.5 for x in pair], 1) for pair in expected]
    torch.testing.assert_close(ours.train().exits(images), joined, rtol=1e-10, atol=1e-10)


def timms_network(architecture, **options):
    network = timm.create_model(architecture, **options).eval().double()
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(0.05 * torch.randn_like(tensor))
    return network


@each_exit
def test_a_convolutional_exit_joins_the_means_of_two_stages(exit, count):
    theirs = timms_network("test_resnet", features_only=True)
    images = torch.randn(3, 3, 32, 32).double()
    first, second, third = (maps.mean((2, 3)) for maps in theirs(images)[-3:])
    expected = [(first, second), (second, third)]
    assert_exits_are(expected[:count], theirs, "test_resnet", exit, images)


@each_exit
def test_a_transformers_exit_joins_a_mean_patch_and_a_later_class_token(exit, count):
    theirs, tokens = timms_network("test_vit", img_size=32), []
    for block in theirs.blocks[-3:]:  # a quarter of its six blocks is one
        block.register_forward_hook(lambda _, __, output: tokens.append(theirs.norm(output)))
    images = torch.randn(3, 3, 32, 32).double()
    theirs(images)
    expected = [(tokens[tap][:, 1:].mean(1), tokens[tap + 1][:, 0]) for tap in range(count)]
    assert_exits_are(expected, theirs, "test_vit", exit, images)
