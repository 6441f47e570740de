"""FedBABU, FedRoD, FedProto, FedDBE and FedALA, against their rules written out in NumPy.

The network is logits = H tanh(B x + a) + c, and its gradients are derived by hand. An epoch is one
batch, so the order of the images does not matter.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax
from torch import nn

from fednas.learners.fedala import FedAla
from fednas.learners.fedbabu import FedBabu
from fednas.learners.feddbe import FedDbe
from fednas.learners.fedproto import FedProto
from fednas.learners.fedrod import FedRod
from fednas.learners.supervised import Visit
from fednas.learners.trainer import ClientTrainer
from fednas.seeding import CPU
from fednas.tensors import Tensors
from tests.learners import plain
from tests.learners.least_squares import plain_sgd

WIDTH, CLASSES, LR, STEPS = 5, 4, 0.2, 3
B, A, H, C = "1.weight", "1.bias", "3.weight", "3.bias"
FEED = plain.feed(12, batch_size=12)  # it has no image of the last class
X, Y = FEED.pixels.reshape(12, -1) / 128 - 1, FEED.shard.labels
ONE_HOT = np.eye(CLASSES)[Y]
TRAINER = ClientTrainer(CPU)


def drawn(seed, **shapes):
    rng = np.random.default_rng(seed)
    shapes = shapes or {B: (WIDTH, 64), A: WIDTH, H: (CLASSES, WIDTH), C: CLASSES}
    return {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}


GLOBAL = drawn(0)


def learner_of(kind, **arguments):
    layers = nn.Flatten(), nn.Linear(64, WIDTH), nn.Tanh(), nn.Linear(WIDTH, CLASSES)
    settings = plain_sgd(lr=LR, local_epochs=STEPS, adapt_epochs=STEPS)
    return kind(nn.Sequential(*layers).double(), settings, **arguments)


def visit(shared, personal=None):
    personal = Tensors.of_arrays(personal) if personal else None
    return Visit(2, Tensors.of_arrays(shared), personal, FEED, TRAINER)


def features(w):
    return np.tanh(X @ w[B].T + w[A])


def logits(w, shift=0):
    return (features(w) + shift) @ w[H].T + w[C]


def errors(logits):
    """The mean cross-entropy's gradient for those logits."""
    return (softmax(logits, 1) - ONE_HOT) / len(Y)


def gradients(w, of_logits, of_features=0, shift=0):
    inner = (of_logits @ w[H] + of_features) * (1 - features(w) ** 2)
    head = {H: of_logits.T @ (features(w) + shift), C: of_logits.sum(0)}
    return {B: inner.T @ X, A: inner.sum(0), **head}


def stepped(w, slopes):
    return {name: w[name] - LR * slopes.get(name, 0) for name in w}


def trained(w, names=(B, A, H, C)):
    for _ in range(STEPS):
        slopes = gradients(w, errors(logits(w)))
        w = stepped(w, {name: slopes[name] for name in names})
    return w


def scored(learner, visit):
    learner.personalize(visit)
    return learner.logits(FEED).numpy()


def assert_equal(tensors, expected):
    assert set(tensors) == set(expected)
    for name in expected:
        np.testing.assert_allclose(tensors[name], expected[name], atol=1e-12, err_msg=name)


def test_fedbabu_trains_and_sends_the_body_and_then_tunes_the_whole():
    learner, expected = learner_of(FedBabu), trained(GLOBAL, (B, A))
    assert_equal(learner.train_round(visit(GLOBAL)).shared, {B: expected[B], A: expected[A]})
    np.testing.assert_allclose(scored(learner, visit(GLOBAL)), logits(trained(GLOBAL)), atol=1e-12)


def fedrod_by_hand(w, own, trains_global):
    for _ in range(STEPS):
        own_errors = errors(logits(w) + features(w) @ own["weight"].T + own["bias"])
        own = stepped(own, {"weight": own_errors.T @ features(w), "bias": own_errors.sum(0)})
        weighted = ONE_HOT.sum(0) * np.exp(logits(w))
        balanced = weighted / weighted.sum(1, keepdims=True)
        if trains_global:
            w = stepped(w, gradients(w, (balanced - ONE_HOT) / len(Y)))
    return w, own


def test_fedrod_balances_the_global_model_and_fits_a_head_on_top():
    learner, own = learner_of(FedRod), drawn(1, weight=(CLASSES, WIDTH), bias=CLASSES)
    zeros = {name: 0 * own[name] for name in own}
    for kept, start in ((own, own), (None, zeros)):
        outcome = learner.train_round(visit(GLOBAL, kept))
        expected_global, expected_own = fedrod_by_hand(GLOBAL, start, trains_global=True)
        assert_equal(outcome.shared, expected_global)
        assert_equal(outcome.personal, expected_own)

    _, of_new_client = fedrod_by_hand(GLOBAL, zeros, trains_global=False)
    for kept, head in ((own, own), (None, of_new_client)):
        expected = logits(GLOBAL) + features(GLOBAL) @ head["weight"].T + head["bias"]
        np.testing.assert_allclose(scored(learner, visit(GLOBAL, kept)), expected, atol=1e-12)


def test_fedproto_pulls_features_to_the_known_means_and_takes_the_nearest():
    learner, w = learner_of(FedProto, pull=3.0), GLOBAL
    means = drawn(2, means=(CLASSES, WIDTH))["means"]
    means[1] = 0  # the server has none of this class
    shared = GLOBAL | {f"class_mean:{label}": means[label] for label in range(CLASSES)}
    for _ in range(STEPS):
        gaps = (features(w) - means[Y]) * (Y != 1)[:, None]
        w = stepped(w, gradients(w, errors(logits(w)), 3.0 * 2 * gaps / gaps.size))
    own_means = {f"class_mean:{label}": features(w)[label == Y].mean(0) for label in range(3)}
    assert_equal(learner.train_round(visit(shared)).shared, w | own_means)

    candidates = np.stack([means[0], features(GLOBAL)[Y == 1].mean(0), means[2]])
    distances = np.square(features(GLOBAL)[:, None] - candidates).sum(2)
    probabilities = softmax(scored(learner, visit(shared)), 1)
    np.testing.assert_allclose(probabilities[:, :3], softmax(-distances / 2, 1), atol=1e-12)


def test_feddbe_begins_as_fedavg_and_sends_its_mean_feature_then():
    outcome = learner_of(FedDbe).train_round(visit(GLOBAL | {"feature_mean:all": np.zeros(WIDTH)}))
    expected = trained(GLOBAL)
    assert_equal(outcome.shared, expected | {"feature_mean:all": features(expected).mean(0)})
    assert outcome.personal is None


def test_feddbe_adds_a_bias_and_pulls_the_running_mean_to_the_agreed_one():
    learner = learner_of(FedDbe, pull=7.0, mean_rate=0.4)
    agreed, start = drawn(3, agreed=WIDTH, bias=WIDTH).values()
    w, bias, running = GLOBAL, start, 0
    for _ in range(STEPS):
        running = 0.6 * running + 0.4 * features(w).mean(0)
        of_logits, of_features = errors(logits(w, bias)), 7.0 * (running - agreed) / WIDTH
        slopes = gradients(w, of_logits, of_features * 0.4 / len(Y), shift=bias)
        w, bias = stepped(w, slopes), bias - LR * (of_logits @ w[H]).sum(0)

    meeting = visit(GLOBAL | {"feature_mean:all": agreed}, {"bias": start})
    learner.train_round(replace(meeting, personal=None))  # another client must leave no trace
    outcome = learner.train_round(meeting)
    assert_equal(outcome.shared, w)
    assert_equal(outcome.personal, {"bias": bias})
    np.testing.assert_allclose(scored(learner, meeting), logits(GLOBAL, start), atol=1e-12)


def fedala_by_hand(local, mix, steps, rate):
    def mixed():
        return GLOBAL | {x: local[x] + mix[x] * (GLOBAL[x] - local[x]) for x in local}

    for _ in range(steps):
        slopes = gradients(mixed(), errors(logits(mixed())))
        mix = {x: (mix[x] - rate * slopes[x] * (GLOBAL[x] - local[x])).clip(0, 1) for x in mix}
    return mixed(), mix


def kept_by_fedala(local, mix):
    return {f"local:{x}": local[x] for x in local} | {f"mix:{x}": mix[x] for x in mix}


@pytest.mark.parametrize(("layers", "names"), [(1, (H, C)), (2, (B, A, H, C))])
def test_fedala_learns_the_mix_of_its_top_layers_and_trains_from_it(layers, names):
    learner = learner_of(FedAla, layers=layers, sample_share=1.0, mix_lr=20.0)
    local = {name: drawn(4)[name] for name in names}
    earlier = {name: (0.5 + drawn(5)[name]).clip(0, 1) for name in names}
    start, mix = fedala_by_hand(local, earlier, steps=1, rate=20.0)
    assert {0, 1} < set(mix[H].flat)

    meeting, expected = visit(GLOBAL, kept_by_fedala(local, earlier)), trained(start)
    outcome = learner.train_round(meeting)
    assert_equal(outcome.shared, expected)
    assert_equal(outcome.personal, kept_by_fedala({x: expected[x] for x in names}, mix))
    np.testing.assert_allclose(scored(learner, meeting), logits(start), atol=1e-12)


def test_fedala_begins_as_fedavg_and_trains_its_first_mix_until_the_loss_settles():
    learner, expected = learner_of(FedAla, sample_share=1.0), trained(GLOBAL)
    local, first = {x: expected[x] for x in (H, C)}, learner.train_round(visit(GLOBAL))
    assert_equal(first.shared, expected)
    assert_equal(first.personal, kept_by_fedala(local, {}))

    _, mix = fedala_by_hand(local, dict.fromkeys(local, 1.0), steps=11, rate=1.0)
    second = learner.train_round(visit(GLOBAL, first.personal.arrays()))
    assert_equal({x: second.personal[f"mix:{x}"] for x in mix}, mix)


@pytest.mark.parametrize(
    ("losses", "epochs"),
    [
        ([1.0] * 200, 11),
        ([9.0, 7.0, 5.0, 3.0] + [1.0] * 200, 14),  # once the last ten are level
        ([1.0, 1.21] * 100, 100),  # their deviation stays at 0.105
        ([float("nan")] * 200, 11),
    ],
)
def test_fedalas_first_mix_trains_for_as_long_as_its_loss_moves(monkeypatch, losses, epochs):
    learner, remaining = learner_of(FedAla), iter(losses)
    monkeypatch.setattr(learner, "_train_mix_epoch", lambda _: next(remaining))
    learner.start_from_mix(visit(GLOBAL, kept_by_fedala({x: GLOBAL[x] for x in (H, C)}, {})))
    assert len(losses) - len(list(remaining)) == epochs


def test_fedala_learns_its_mix_on_that_share_of_the_images():
    learner, seen = learner_of(FedAla, sample_share=0.5), []
    learner.network.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    head = {name: GLOBAL[name] for name in (H, C)}
    learner.train_round(visit(GLOBAL, kept_by_fedala(head, head)))
    assert seen == [6, 12, 12, 12]


class Distilled(nn.Module):
    """Averages two classifiers, as DeiT does."""

    head_names = "head", "head_dist"

    def __init__(self):
        super().__init__()
        self.head, self.head_dist = nn.Linear(64, CLASSES), nn.Linear(64, CLASSES)

    def forward(self, images):
        return (self.head(images.flatten(1)) + self.head_dist(images.flatten(1))) / 2


def test_the_linear_head_of_a_network_with_two_classifiers_means_its_logits():
    learner = FedRod(Distilled().double(), plain_sgd())
    weight, bias = drawn(6, weight=(CLASSES, 64), bias=CLASSES).values()
    before = learner.logits(FEED).numpy()
    learner.linear_head.add(torch.tensor(weight), torch.tensor(bias))
    np.testing.assert_allclose(learner.logits(FEED), before + X @ weight.T + bias, atol=1e-12)
    learner.linear_head.replace(torch.tensor(weight), torch.tensor(bias))
    np.testing.assert_allclose(learner.logits(FEED), X @ weight.T + bias, atol=1e-12)
    np.testing.assert_allclose(learner.linear_head.weight.detach(), weight)
