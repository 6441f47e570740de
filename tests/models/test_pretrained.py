"""Files of weights, against the networks that wrote them."""

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

from fednas.errors import FedNASError
from fednas.models.baselines import resnet18
from fednas.models.heads import freeze_backbone, head_tensors, last_linear
from fednas.models.pretrained import RESNET18, load_body_weights, normalisation
from fednas.models.resnet import resnet8
from fednas.models.spec import NetworkSpec
from fednas.models.timm_models import require_size, timm_network

SPEC = NetworkSpec(3, (64, 64), 5)
FAMILIES = {  # with the size that each is built for
    "test_resnet": 64,
    "test_efficientnet": 64,
    "test_byobnet": 64,
    "test_nfnet": 64,
    "test_vit": 160,
    "test_convnext": 64,  # a norm inside `head`
    "test_mambaout": 64,  # a norm and a hidden layer inside `head`
    "mobilenetv3_small_050": 64,
    "dla46_c": 64,  # ends in a convolution
    "pit_ti_distilled_224": 224,  # two classifiers
    "repvit_m0_9": 64,  # two, each behind a norm
    "tiny_vit_5m_224": 64,
}


@pytest.fixture
def saved(tmp_path):
    torch.manual_seed(0)

    def saved(weights, prefix=""):
        path = tmp_path / "weights.safetensors"
        save_file({prefix + name: each.contiguous() for name, each in weights.items()}, path)
        return path

    return saved


def unsettled(network):
    """With no tensor as a new network has it, so that one that is not loaded shows."""
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(0.02 * torch.randn_like(tensor))
    return network.eval()


@pytest.mark.parametrize(("architecture", "side"), FAMILIES.items())
@torch.no_grad()
def test_our_features_are_timms_own(saved, architecture, side):
    theirs = unsettled(timm.create_model(architecture, num_classes=11))
    spec, images = NetworkSpec(3, (side, side), 5), torch.randn(2, 3, side, side).double()
    ours = timm_network(spec, architecture, revision=2).eval().double()
    ours(images)  # fills any cache
    weights = load_body_weights(saved(theirs.state_dict(), "module.net."), spec, architecture)
    new = ours.load_state_dict(weights, strict=False).missing_keys
    theirs_own = theirs.double().state_dict()
    assert new == [name for name in theirs_own if theirs_own[name].shape[:1] == (11,)]

    # With the first five of their classes for a classifier, the outputs are theirs.
    ours.load_state_dict({name: theirs_own[name][:5] for name in new}, strict=False)
    (name, layer), seen = last_linear(ours), []
    theirs.get_submodule(name).register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    torch.testing.assert_close(ours(images), theirs(images)[:, :5], rtol=1e-10, atol=1e-10)

    weight, bias = torch.randn(5, layer.weight.shape[1]).double(), torch.randn(5).double()
    ours.load_state_dict(head_tensors(ours, weight, bias), strict=False)
    expected = seen[0].flatten(1) @ weight.T + bias
    torch.testing.assert_close(ours(images), expected, rtol=1e-10, atol=1e-10)

    freeze_backbone(ours)
    assert [name for name, each in ours.named_parameters() if each.requires_grad] == new


def test_a_transformer_takes_grey_images_of_another_size(saved):
    given = timm.create_model("test_vit").state_dict()
    weights = load_body_weights(saved(given), NetworkSpec(1, (32, 48), 1000), "test_vit")
    assert weights["pos_embed"].shape[1] == 1 + 2 * 3
    patches = given["patch_embed.proj.weight"].sum(1, keepdim=True)
    torch.testing.assert_close(weights["patch_embed.proj.weight"], patches)


@pytest.mark.parametrize("build", ["test_resnet", resnet8])
@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda given: {name.replace(".", "_"): given[name] for name in given}, "no tensor conv1"),
        (lambda given: {n: given[n] for n in given if n != "bn1.bias"}, "no tensor bn1.bias"),
        (lambda given: given | {"layer1.9.conv1.weight": torch.ones(1)}, "no place for its layer1"),
        (lambda given: given | {"bn1.bias": given["bn1.bias"] / 0}, "bn1.bias is not finite"),
        (lambda given: given | {"bn1.bias": torch.ones(3)}, r"bn1.bias.*\[3\]"),
        (lambda given: {f"{a}.{n}": given[n].clone() for a in "ab" for n in given}, "its b."),
    ],
    ids=["renamed", "missing", "deeper", "nan", "shape", "two networks"],
)
def test_a_file_that_does_not_fit_is_refused(saved, build, change, says):
    network = timm.create_model(build) if isinstance(build, str) else build(SPEC)
    with pytest.raises(FedNASError, match=f"does not fit.*{says}"):
        load_body_weights(saved(change(network.state_dict())), SPEC, build)


def test_a_deeper_resnet_is_refused_unless_a_run_began_with_it(saved):
    with torch.device("meta"):
        shapes = torchvision.models.resnet34().state_dict()
    path = saved({name: torch.ones(each.shape, dtype=torch.bool) for name, each in shapes.items()})
    spec = NetworkSpec(3, (64, 64), 5, pretrained=True)
    with pytest.raises(FedNASError, match=r"no place for its layer1\.2\."):
        load_body_weights(path, spec, resnet18)
    assert load_body_weights(path, spec, resnet18, strict=False)["layer4.1.conv2.weight"].all()


def test_a_classifier_may_have_another_name_and_stand_outside_the_prefix(saved):
    given = resnet8(SPEC).state_dict()
    body = {name: each for name, each in given.items() if not name.startswith("head")}
    file = {f"encoder.{name}": body[name] for name in body} | {"fc.1.weight": torch.ones(2, 64)}
    torch.testing.assert_close(load_body_weights(saved(file), SPEC, resnet8), body)


@pytest.mark.parametrize("kept", [("body", "head.0"), ("body",)])
def test_hidden_layers_of_a_users_head_are_loaded_if_the_file_has_them(saved, kept):
    def build(spec):
        head = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, spec.classes))
        return nn.ModuleDict({"body": nn.Linear(3, 4), "head": head})

    given = {name: each for name, each in build(SPEC).state_dict().items() if name.startswith(kept)}
    torch.testing.assert_close(load_body_weights(saved(given), SPEC, build), given)


@pytest.mark.parametrize(
    ("architecture", "size", "says"),
    [
        ("vit_tiny_patch16_224", (32, 40), "patches of 16 px would leave out.*image_size=48"),
        ("test_vit", (8, 8), "fails with.*image_size=16"),
        ("test_convnext", (34, 34), "patches of 4 px would leave out.*image_size=36"),
        ("test_convnext", (28, 28), "fails with.*image_size=32"),
    ],
)
def test_a_size_is_refused_with_the_next_that_fits(architecture, size, says):
    with pytest.raises(FedNASError, match=says):
        require_size(NetworkSpec(3, size, 5), architecture)


def test_group_norm_keeps_the_activation_that_timms_batch_norm_holds():
    spec = NetworkSpec(3, (32, 32), 5, "group")
    network, maps = timm_network(spec, "test_efficientnet", revision=2), torch.randn(2, 24, 4, 4)
    assert not list(network.buffers())
    expected = nn.functional.silu(nn.functional.group_norm(maps, 1))
    torch.testing.assert_close(network.bn1(maps), expected)


def test_a_network_that_states_no_revision_keeps_its_tensors_and_its_head():
    spec = NetworkSpec(3, (32, 32), 5, "group")
    assert "bn1.running_var" in timm_network(spec, "test_efficientnet").state_dict()
    freeze_backbone(network := timm_network(spec, "test_convnext"))
    assert network.head.norm.weight.requires_grad


def test_our_resnets_expect_what_timm_says_of_their_weights():
    theirs = timm.models.get_pretrained_cfg(RESNET18)
    assert normalisation(RESNET18, 3) == {"mean": theirs.mean, "std": theirs.std}
