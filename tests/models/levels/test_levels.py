"""Both levels against the plain networks, in float64."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from fednas.models.architecture import Dense, Partial, Sampled, SearchNetwork
from fednas.models.derived import DerivedNetwork
from fednas.models.levels import kernel_threads, portable
from fednas.models.levels.fused import tape
from fednas.models.space import OPERATIONS
from fednas.models.spec import NetworkSpec
from fednas.spaces.genotype import Genotype, derive
from tests.models import plain
from tests.models.genotypes import EVERY_OPERATION

LEVELS = {"portable": portable, "fused": nullcontext}


def unsettle(network):
    """Away from the initial values, at which a forgotten scale or statistic would not show."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.5, 2)
        if isinstance(module, nn.BatchNorm2d | nn.GroupNorm) and module.affine:
            nn.init.normal_(module.weight, 1, 0.5)
            nn.init.normal_(module.bias, 0, 0.5)
    return network


def observe(network, forward, images, extra=()):
    """Everything that a pass gives or changes, by name."""
    torch.manual_seed(1)
    images = images.clone().requires_grad_()
    outputs = forward(images)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    loss = sum((output * torch.randn_like(output)).sum() for output in outputs)
    inputs = dict(network.named_parameters()) | dict(extra) | {"images": images}
    gradients = torch.autograd.grad(loss, list(inputs.values()), allow_unused=True)
    named = {f"d {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}
    return dict(enumerate(outputs)) | dict(network.named_buffers()) | named


def assert_same(found, expected, tolerance=1e-8):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if value is None:
            assert found[name] is None, name
        else:
            assert found[name].shape == value.shape, name
            error = (found[name] - value).abs().max()
            assert error <= tolerance * (1 + value.abs().max()), name


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    ("relaxation", "norm", "training", "batch", "size", "channels", "candidates"),
    [
        (Dense, "batch", True, 3, (9, 11), 3, OPERATIONS),
        (Dense, "batch", False, 9, (8, 8), 2, OPERATIONS),
        (Dense, "group", True, 2, (10, 8), 2, OPERATIONS),
        (Dense, "batch", True, 16, (16, 16), 2, ("sep_conv_5x5", "skip_connect")),
        (Dense, "batch", True, 1, (8, 13), 2, ("max_pool_3x3", "none")),
        (Dense, "group", False, 2, (67, 40), 2, ("dil_conv_3x3", "avg_pool_3x3")),
        (Partial, "batch", True, 5, (11, 9), 8, OPERATIONS),
        (Partial, "group", True, 2, (8, 8), 4, ("dil_conv_5x5", "none", "skip_connect")),
        (Partial, "batch", False, 2, (9, 9), 4, ("max_pool_3x3", "sep_conv_3x3")),
        (Sampled, "batch", True, 11, (9, 12), 3, OPERATIONS),
        (Sampled, "group", False, 2, (8, 8), 2, OPERATIONS),
        (Sampled, "batch", True, 2, (8, 8), 2, ("none", "sep_conv_3x3")),
    ],
)
def test_supernet_matches_the_plain_one(
    level, relaxation, norm, training, batch, size, channels, candidates
):
    torch.manual_seed(0)
    spec = NetworkSpec(2, size, 5, norm)
    fast = unsettle(SearchNetwork(spec, channels, 3, candidates, relaxation)).double()
    oracle = plain.Supernet(spec, channels, 3, candidates, relaxation.channel_groups).double()
    oracle.load_state_dict(fast.supernet.state_dict())
    fast.train(training), oracle.train(training)
    architecture = fast.architecture
    for parameter in architecture.parameters():
        nn.init.normal_(parameter)
    architecture.begin_step(0.5)
    images = torch.randn(batch, 2, *size, dtype=torch.float64)
    alpha = dict(architecture.named_parameters())

    expected = observe(oracle, lambda x: oracle(x, architecture()), images, alpha)
    with LEVELS[level]():
        assert_same(observe(fast.supernet, fast, images, alpha), expected)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    ("norm", "training", "batch", "size", "cells", "options"),
    [
        ("batch", True, 3, (9, 11), 4, {}),
        ("batch", True, 10, (8, 8), 4, {"drop_path": 0.3, "auxiliary": True}),
        ("batch", False, 1, (13, 8), 3, {"drop_path": 0.3, "auxiliary": True}),
        ("group", True, 5, (12, 17), 3, {"drop_path": 0.5, "auxiliary": True}),
        ("batch", True, 2, (70, 97), 3, {}),
    ],
)
def test_derived_network_matches_the_plain_one(level, norm, training, batch, size, cells, options):
    torch.manual_seed(0)
    arguments = NetworkSpec(2, size, 5, norm), 3, cells, EVERY_OPERATION
    fast = unsettle(DerivedNetwork(*arguments, **options)).double().train(training)
    oracle = plain.DerivedNetwork(*arguments, **options).double().train(training)
    oracle.load_state_dict(fast.state_dict())
    images = torch.randn(batch, 2, *size, dtype=torch.float64)

    expected = observe(oracle, oracle, images)
    with LEVELS[level]():
        assert_same(observe(fast, fast, images), expected)


@settings(max_examples=6)
@given(st.tuples(st.integers(8, 72), st.integers(8, 24)), st.integers(1, 17))
@example((8, 8), 1)
@example((65, 8), 1)
@example((8, 65), 2)
def test_any_size_from_8_pixels_up(size, batch):
    torch.manual_seed(0)
    arguments = NetworkSpec(1, size, 3), 2, 3, EVERY_OPERATION
    fast, oracle = DerivedNetwork(*arguments).double(), plain.DerivedNetwork(*arguments).double()
    oracle.load_state_dict(fast.state_dict())
    images = torch.randn(batch, 1, *size, dtype=torch.float64)

    assert_same(observe(fast, fast, images), observe(oracle, oracle, images), tolerance=1e-6)


@pytest.mark.parametrize(("size", "blocks"), [((16, 16), 3), ((23, 9), 1), ((8, 40), 1)])
def test_narrow_bands_match_the_plain_network(monkeypatch, size, blocks):
    monkeypatch.setattr(tape, "BAND", 0)
    monkeypatch.setattr(tape, "FEWEST_IN_A_BAND", blocks)
    torch.manual_seed(0)
    arguments = NetworkSpec(1, size, 3), 3, 3, EVERY_OPERATION
    fast, oracle = DerivedNetwork(*arguments).double(), plain.DerivedNetwork(*arguments).double()
    oracle.load_state_dict(fast.state_dict())
    images = torch.randn(3, 1, *size, dtype=torch.float64)

    assert_same(observe(fast, fast, images), observe(oracle, oracle, images), tolerance=1e-6)


# Partial's strided maps need kernels of their own, which the tests above compile in float64.
@pytest.mark.parametrize(
    ("relaxation", "dtype"), [(Dense, torch.float32), (Partial, torch.float64)]
)
def test_the_number_of_threads_changes_no_bit(relaxation, dtype):
    def observed(threads):
        torch.manual_seed(0)
        network = SearchNetwork(NetworkSpec(2, (16, 12), 3), 4, 3, OPERATIONS, relaxation)
        with kernel_threads(threads):
            return observe(network.to(dtype), network, torch.randn(21, 2, 16, 12, dtype=dtype))

    alone = observed(1)
    for threads in (2, 5):
        assert_same(observed(threads), alone, tolerance=0)


@pytest.mark.parametrize("level", LEVELS)
def test_float32_stays_close_to_float64(level):
    torch.manual_seed(0)
    spec = NetworkSpec(1, (16, 12), 3)
    fast, oracle = SearchNetwork(spec, 4, 1), plain.Supernet(spec, 4, 1).double()
    oracle.load_state_dict(fast.supernet.state_dict())
    images, alpha = torch.randn(6, 1, 16, 12), {"alpha": fast.architecture.alpha}

    expected = observe(oracle, lambda x: oracle(x.double(), fast.architecture()), images, alpha)
    with LEVELS[level]():
        found = observe(fast.supernet, lambda x: fast(x).double(), images, alpha)

    assert_same(found, expected, tolerance=1e-3)


@pytest.mark.parametrize("level", LEVELS)
def test_equal_maxima_and_a_blank_image_match_the_plain_network(level):
    """Digits have a flat background, where a pool must send the gradient to one pixel only."""
    torch.manual_seed(0)
    cell = [("max_pool_3x3", source) for source in (0, 1, 1, 2, 2, 3, 3, 4)]
    arguments = NetworkSpec(1, (12, 12), 3), 2, 1, Genotype(cell, cell)
    fast, oracle = DerivedNetwork(*arguments).double(), plain.DerivedNetwork(*arguments).double()
    oracle.load_state_dict(fast.state_dict())
    images = torch.zeros(3, 1, 12, 12, dtype=torch.float64)
    images[1:, :, 4:7, 3:6].normal_()

    expected = observe(oracle, oracle, images)
    with LEVELS[level]():
        assert_same(observe(fast, fast, images), expected)


def test_on_flat_images_the_levels_differ_only_where_maxima_tie():
    """Rounding decides which of the equal pixels is the largest, and either gradient is right."""

    def disagreements(candidates, noise):
        count = 0
        for seed in range(6):
            torch.manual_seed(seed)
            genotype = derive(torch.rand(2, 14, len(candidates)).numpy(), candidates)
            network = DerivedNetwork(NetworkSpec(1, (10, 10), 3), 2, 3, genotype).double()
            images = torch.randn(4, 1, 10, 10, dtype=torch.float64)
            images[:2] = 0.7 + noise * images[:2]
            fused = observe(network, network, images)
            with portable():
                wide = observe(network, network, images)
            torch.testing.assert_close(fused[0], wide[0])
            gradients = (name for name in wide if str(name).startswith("d "))
            count += not all(
                torch.allclose(fused[name], wide[name], atol=1e-7) for name in gradients
            )
        return count

    assert disagreements([name for name in OPERATIONS if "max" not in name], noise=0) == 0
    assert disagreements(OPERATIONS, noise=1e-7) == 0


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("relaxation", [Dense, Partial])
def test_alphas_gradient_matches_finite_differences(level, relaxation):
    torch.manual_seed(0)
    network = SearchNetwork(NetworkSpec(1, (8, 8), 3), 4, 3, relaxation=relaxation).double()
    images, labels = torch.randn(3, 1, 8, 8, dtype=torch.float64), torch.arange(3)
    alphas = list(network.architecture.parameters())
    directions = [torch.randn_like(alpha) for alpha in alphas]

    def loss_after(step):
        with torch.no_grad():
            for alpha, direction in zip(alphas, directions, strict=True):
                alpha += step * direction
        return nn.functional.cross_entropy(network(images), labels)

    with LEVELS[level](), network.weights_frozen():
        loss_after(0.5).backward()
        difference = (loss_after(1e-7) - loss_after(-2e-7)).item() / 2e-7

    slope = sum((a.grad * d).sum().item() for a, d in zip(alphas, directions, strict=True))
    assert abs(slope) > 1e-3
    assert slope == pytest.approx(difference, rel=1e-5)
    assert all(
        weight.grad is None and weight.requires_grad for weight in network.supernet.parameters()
    )
