import math

import pytest
import torch
from torch.nn import functional as F

from fednas.learners.search import SearchLearner, SearchRules
from fednas.models.architecture import SearchNetwork
from fednas.models.levels import portable
from fednas.models.spec import NetworkSpec
from fednas.on_device import thread_count
from tests.learners import plain

CANDIDATES = ("none", "avg_pool_3x3", "skip_connect", "dil_conv_3x3")
ALPHA = "architecture.alpha"
CLIP = 0.3


def network(cells=1):
    torch.manual_seed(0)
    return SearchNetwork(NetworkSpec(1, (8, 8), plain.CLASSES), 2, cells, CANDIDATES).double()


def loss(network, batch):
    return F.cross_entropy(network(batch.images), batch.labels)


def milenas(network, feed, epochs, alpha_lr, train_weight, simultaneous):
    alpha = network.architecture.alpha
    sgd = plain.Sgd((each for each in network.parameters() if each is not alpha), CLIP)
    mean, square, steps = 0, 0, 0
    for epoch in range(epochs):
        w_half, alpha_half = feed.keyed(epoch).halves()
        assert not set(w_half.shard.rows) & set(alpha_half.shard.rows)
        for w_batch, alpha_batch in zip(w_half.shuffled(), alpha_half.cycled(), strict=False):
            on_w = loss(network, w_batch) if simultaneous else None
            mixed = loss(network, alpha_batch)
            if train_weight:
                mixed = mixed + train_weight * (on_w if simultaneous else loss(network, w_batch))
            gradient = (
                torch.autograd.grad(mixed, alpha, retain_graph=True)[0] + 1e-3 * alpha.detach()
            )
            if simultaneous:
                sgd.step(on_w, lr=0.1)
            steps += 1
            mean, square = 0.5 * mean + 0.5 * gradient, 0.999 * square + 0.001 * gradient**2
            deviation = (square / (1 - 0.999**steps)).sqrt()
            with torch.no_grad():
                alpha -= alpha_lr * mean / (1 - 0.5**steps) / (deviation + 1e-8)
            if not simultaneous:
                sgd.step(loss(network, w_batch), lr=0.1)
    assert any(sgd.clipped)
    return network


@pytest.mark.parametrize(
    ("cells", "train_weight", "simultaneous"),
    [(3, 1.0, False), (1, 0.5, False), (1, 0.0, False), (1, 0.5, True)],
)
def test_a_round_equals_milenas_written_out(cells, train_weight, simultaneous):
    rules = SearchRules(alpha_lr=0.05, train_weight=train_weight, simultaneous=simultaneous)
    feed = plain.feed(13)
    learner = SearchLearner(network(cells), plain.training(clip=CLIP), rules)
    shared = learner.train_round(plain.visit(learner, feed, round=2)).shared
    with portable():  # which can pass backwards twice
        expected = milenas(
            network(cells), feed.keyed("train", 2), 2, 0.05, train_weight, simultaneous
        )
    plain.assert_close(shared, expected)
    passes = {tensor.item() for name, tensor in shared.items() if "num_batches" in name}
    assert passes == {4 * (3 if train_weight and not simultaneous else 2)}


@pytest.mark.parametrize(("halves", "images"), [(True, 6), (False, 12)])
def test_without_halves_w_and_alpha_each_meet_every_image(halves, images):
    learner = SearchLearner(network(), plain.training(), SearchRules(halves=halves))
    w_batches, alpha_batches = zip(*learner.batches(plain.feed(12)), strict=True)
    for_w, for_alpha = (torch.cat([b.images for b in each]) for each in (w_batches, alpha_batches))
    assert len(for_w.unique(dim=0)) == len(for_alpha.unique(dim=0)) == images
    assert len(torch.cat([for_w, for_alpha]).unique(dim=0)) == 12
    assert not torch.equal(for_w, for_alpha)


def test_the_gradient_of_alpha_matches_finite_differences():
    learner, feed = SearchLearner(network(), plain.training(), SearchRules(0, 0, 0.5)), plain.feed()
    w_batch, alpha_batch, _ = feed.in_order()
    alpha = learner.network.architecture.alpha
    with torch.no_grad():
        alpha.normal_()
    learner.configure_optimizers()
    learner.step_alpha(w_batch, alpha_batch)
    start, direction = alpha.detach().clone(), torch.randn_like(alpha)

    @torch.no_grad()
    def moved(step):
        alpha.copy_(start + step * direction)
        return loss(learner.network, alpha_batch) + 0.5 * loss(learner.network, w_batch)

    slope = (moved(1e-6) - moved(-1e-6)).item() / 2e-6
    assert abs(slope) > 1e-4
    assert (alpha.grad * direction).sum().item() == pytest.approx(slope, rel=1e-5)


def test_alpha_lr_0_freezes_alpha_and_trains_the_weights():
    learner = SearchLearner(network(), plain.training(), SearchRules(alpha_lr=0))
    visit = plain.visit(learner, plain.feed())
    shared = learner.train_round(visit).shared
    assert torch.equal(shared[ALPHA], visit.shared[ALPHA])
    assert not torch.equal(shared["supernet.head.weight"], visit.shared["supernet.head.weight"])


@pytest.mark.parametrize("images", [1, 2, 9])
def test_a_small_client_searches_too_and_optimizers_start_afresh(images):
    learner = SearchLearner(network(), plain.training(local_epochs=1), SearchRules())
    visit = plain.visit(learner, plain.feed(images))
    shared = learner.train_round(visit).shared
    assert shared.is_finite()
    assert not torch.equal(shared[ALPHA], visit.shared[ALPHA])
    assert learner.train_round(visit).shared.sha256() == shared.sha256()


def test_a_collapse_shows_in_the_entropy_and_the_identity_count():
    learner = SearchLearner(network(), plain.training(), SearchRules())
    start = learner.dump()
    with torch.no_grad():
        learner.network.architecture.alpha[..., CANDIDATES.index("skip_connect")] = 30
    collapsed = learner.describe_shared(learner.dump())
    assert (collapsed["identities"], round(collapsed["alpha_entropy"], 6)) == (8, 0)
    assert learner.describe_shared(start)["alpha_entropy"] == pytest.approx(math.log(4), abs=1e-4)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_the_optimizers_step_on_one_thread_which_changes_no_bit(monkeypatch, optimizer):
    """On two threads, each of a supernet's many tensors would make both wait for each other."""
    threads_met = []

    def stepped():
        torch.manual_seed(0)
        supernet = SearchNetwork(NetworkSpec(1, (8, 8), plain.CLASSES), 6, 1, CANDIDATES)
        learner = SearchLearner(supernet, plain.training(optimizer=optimizer), SearchRules())
        optimizers = learner.configure_optimizers()
        for each in optimizers:
            each.register_step_pre_hook(lambda *_: threads_met.append(torch.get_num_threads()))
        for parameter in supernet.parameters():
            parameter.grad = torch.randn_like(parameter)
        with thread_count(2):
            for each in optimizers * 2:
                learner.step_optimizer(each)
            assert torch.get_num_threads() == 2
        return learner.dump().sha256()

    on_one = stepped()
    monkeypatch.delattr(SearchLearner, "step_optimizer")
    assert stepped() == on_one
    assert threads_met == [1] * 4 + [2] * 4
