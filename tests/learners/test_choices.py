"""`proximal`, `optimizer`, FedRep and frozen parameters, against loops written out by hand."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from fednas.learners.ditto import Ditto
from fednas.learners.fedrep import FedRep
from fednas.learners.meta import Maml, PerFedAvg
from fednas.learners.supervised import Learner
from tests.learners import plain
from tests.learners.least_squares import FEATURES, Problem, on_a_line, plain_sgd

START, OWN = np.random.default_rng(3).normal(size=(2, FEATURES))
PROBLEM = Problem(0)


def descended(w, pull=0.0):
    for _ in range(3):
        w = w - 0.05 * (PROBLEM.slope(w) + pull * (w - START))
    return w


def test_proximal_pulls_training_and_not_adaptation():
    learner = on_a_line(Learner, OWN, plain_sgd(local_epochs=3, adapt_epochs=3, proximal=0.7))
    sent = learner.train_round(PROBLEM.visit(START)).shared["w"]
    np.testing.assert_allclose(sent, descended(START, 0.7), rtol=1e-12)
    learner.personalize(PROBLEM.visit(START))
    np.testing.assert_allclose(learner.dump()["w"], descended(START), rtol=1e-12)


def test_proximal_leaves_dittos_own_model_its_own_pull():
    ditto = on_a_line(Ditto, OWN, plain_sgd(local_epochs=3, proximal=0.7), pull=0.2)
    outcome = ditto.train_round(PROBLEM.visit(START, OWN))
    np.testing.assert_allclose(outcome.shared["w"], descended(START, 0.7), rtol=1e-12)
    np.testing.assert_allclose(outcome.personal["w"], descended(OWN, 0.2), rtol=1e-12)


def test_adamw():
    settings = plain_sgd(local_epochs=3, optimizer="adamw", momentum=0.8, weight_decay=0.1)
    w, m, v = START, 0, 0
    for step in (1, 2, 3):
        slope = PROBLEM.slope(w)
        m, v = 0.8 * m + 0.2 * slope, 0.999 * v + 0.001 * slope**2
        move = m / (1 - 0.8**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
        w = w - 0.05 * (move + 0.1 * w)
    sent = on_a_line(Learner, OWN, settings).train_round(PROBLEM.visit(START)).shared["w"]
    np.testing.assert_allclose(sent, w, rtol=1e-9)


def test_fedrep_trains_the_head_and_then_the_body():
    network, feed = plain.network(), plain.feed(batch_size=10)
    by_hand = copy.deepcopy(network)
    learner = FedRep(network, plain.training(local_epochs=2), head_epochs=3)
    trained = learner.train_round(plain.visit(learner, feed)).shared

    images, labels = next(feed.in_order())
    for part, epochs in ((by_hand[-1], 3), (by_hand[:-1], 2)):
        sgd = plain.Sgd(part.parameters(), clip=5)
        for _ in range(epochs):
            sgd.step(F.cross_entropy(by_hand(images), labels), 0.1)
    plain.assert_close(trained, by_hand)

    learner.personalize(plain.visit(learner, feed))
    changed = {n for n, w in network.named_parameters() if not torch.equal(w, trained[n])}
    assert changed == {"5.weight", "5.bias"}
    assert all(weight.requires_grad for weight in network.parameters())


@pytest.mark.parametrize(
    "kind", [Learner, Ditto, Maml, partial(PerFedAvg, hessian_free=True), FedRep]
)
def test_frozen_parameters_stay_as_they_are(kind):
    network = plain.network()
    network[1].requires_grad_(False)
    learner = kind(network, plain.training(proximal=0.1))
    visit = plain.visit(learner, plain.feed())
    sent = learner.train_round(visit).shared
    same = {n for n, _ in network.named_parameters() if torch.equal(sent[n], visit.shared[n])}
    assert same == {"1.weight", "1.bias"}
