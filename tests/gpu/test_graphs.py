"""A replayed network against the same network called as usual."""

import copy
from functools import partial

import pytest
import torch

from fednas.check.cases import SMALL, derived, supernet
from fednas.learners import graphs
from fednas.learners.graphs import Replayed
from fednas.models.architecture import Partial, Sampled
from fednas.models.levels import portable
from fednas.on_device import without_tf32

NETWORKS = {
    "dense": partial(supernet, SMALL, cells=1),
    "partial": partial(supernet, SMALL, cells=1, relaxation=Partial),
    "derived": partial(derived, SMALL, drop_path=0.3, auxiliary=True),
}


@pytest.fixture(autouse=True)
def replays(gpu, monkeypatch):
    counted, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda it: counted.append(replay(it)))
    with without_tf32():
        yield counted


def loss_of(network, images, seed=0):
    torch.manual_seed(seed)
    outputs = network(torch.randn(images, 3, *SMALL.image_size, device="cuda"))
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    return sum(each.float().square().mean() for each in outputs)


def assert_alike(work, name, tolerance=1e-3):
    """`work(call, network)` leaves gradients behind."""
    usual = NETWORKS[name]().cuda()
    other = copy.deepcopy(usual)
    work(usual, usual)
    work(Replayed(other), other)
    for part in (lambda net: [w.grad for w in net.parameters()], lambda net: net.buffers()):
        found, expected = (torch.cat([x.flatten() for x in part(net)]) for net in (other, usual))
        assert (found - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("mixed", [False, True], ids=["float32", "bfloat16"])
def test_sizes_take_turns_while_the_weights_change(replays, name, mixed):
    def work(call, network):
        for seed, images in enumerate([8, 8, 3, 8, 3, 8, 3]):
            with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
                loss = loss_of(call, images, seed)
            loss.backward()
            with torch.no_grad():
                for weight in network.parameters():
                    weight.add_(torch.randn_like(weight), alpha=0.05)

    assert_alike(work, name, 0.05 if mixed else 1e-3)
    assert len(replays) == 2 * 5


def test_two_passes_before_one_backward_pass(replays):
    def work(call, _):
        for seed in range(3):
            loss_of(call, 4, seed)  # dropped, which frees the recordings
            (loss_of(call, 4, seed + 10) + loss_of(call, 4, seed + 20)).backward()

    assert_alike(work, "derived")
    assert len(replays) == 2 + 2 * 3


def test_alpha_alone_then_every_weight(replays):
    def work(call, network):
        for seed in range(3):
            with network.weights_frozen():
                loss_of(call, 4, seed).backward()
            loss_of(call, 4, seed + 10).backward()

    assert_alike(work, "dense")
    assert len(replays) == 2 * 4


def test_a_new_drop_path_is_recorded_anew():
    def work(call, network):
        for seed, drop in enumerate([0.1, 0.1, 0.6, 0.6, 0.6]):
            network.drop_path = drop
            loss_of(call, 4, seed).backward()

    assert_alike(work, "derived")


def test_without_room_it_runs_as_usual(replays, monkeypatch):
    monkeypatch.setattr(graphs, "MEMORY_IN_PASSES", 10**9)
    assert_alike(lambda call, _: [loss_of(call, 4, n).backward() for n in range(3)], "derived")
    assert not replays


def test_memory_may_run_out_in_the_middle_of_a_recording(replays):
    def greedy(*_):
        if torch.cuda.is_current_stream_capturing():
            torch.empty(2**45, device="cuda")

    def work(call, network):
        network.head.register_forward_hook(greedy)
        for seed in range(3):
            loss_of(call, 4, seed).backward()

    assert_alike(work, "derived")
    assert not replays


def test_a_sampled_search_is_not_recorded(replays):
    call = Replayed(supernet(SMALL, cells=1, relaxation=Sampled).cuda())
    for _ in range(3):
        loss_of(call, 4).backward()
    assert not replays


def test_second_derivatives_name_their_fix():
    network = NETWORKS["derived"]().cuda()
    call, weight = Replayed(network), network.head.weight
    loss_of(call, 4).backward()
    with pytest.raises(RuntimeError, match=r"portable\(\)"):
        torch.autograd.grad(loss_of(call, 4), weight, create_graph=True)
    with portable():
        assert torch.autograd.grad(loss_of(call, 4), weight, create_graph=True)[0].requires_grad
