import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fednas.data.batches import Batch
from fednas.learners.meta import Maml, PerFedAvg
from tests.learners.least_squares import FEATURES, Problem, on_a_line, plain_sgd

W = np.random.default_rng(1).normal(size=FEATURES)
A = 0.1  # the inner learning rate
QUERY, SUPPORT, CURVATURE = Problem(1), Problem(2), Problem(3)


def meta_gradient(learner, *problems):
    return learner.meta_gradient(tuple(each.batch for each in problems))[1][0].detach()


def test_per_fedavg_takes_the_query_gradient_after_the_inner_step():
    learner = on_a_line(PerFedAvg, W, plain_sgd(), inner_lr=A)
    expected = QUERY.slope(W - A * SUPPORT.slope(W))
    np.testing.assert_allclose(meta_gradient(learner, QUERY, SUPPORT), expected, rtol=1e-12)


def test_the_hessian_free_variant_multiplies_by_the_third_batchs_curvature():
    learner = on_a_line(PerFedAvg, W, plain_sgd(), inner_lr=A, hessian_free=True)
    expected = (np.eye(4) - A * CURVATURE.hessian) @ QUERY.slope(W - A * SUPPORT.slope(W))
    found = meta_gradient(learner, QUERY, SUPPORT, CURVATURE)
    np.testing.assert_allclose(found, expected, rtol=1e-9)


@pytest.mark.parametrize("steps", [1, 3])
def test_maml_differentiates_through_every_inner_step(steps):
    learner = on_a_line(Maml, W, plain_sgd(), inner_lr=A, inner_steps=steps)
    adapted = W
    for _ in range(steps):
        adapted = adapted - A * SUPPORT.slope(adapted)
    jacobian = np.linalg.matrix_power(np.eye(4) - A * SUPPORT.hessian, steps)
    expected = jacobian @ QUERY.slope(adapted)
    np.testing.assert_allclose(meta_gradient(learner, QUERY, SUPPORT), expected, rtol=1e-12)


def test_the_meta_gradient_is_applied_at_the_original_weights():
    learner = on_a_line(PerFedAvg, W * 0, plain_sgd(lr=0.05), inner_lr=A)
    outcome = learner.train_round(QUERY.visit(W))
    expected = W - 0.05 * QUERY.slope(W - A * QUERY.slope(W))
    np.testing.assert_allclose(outcome.shared["w"], expected, rtol=1e-12)


@pytest.mark.parametrize(("method", "steps"), [(PerFedAvg, 1), (Maml, 2)])
@pytest.mark.parametrize("batch_size", [3, 4, 64])
def test_a_clients_model_is_plain_steps_on_all_its_images(method, steps, batch_size):
    options = {"inner_steps": steps} if method is Maml else {}
    learner = on_a_line(method, W * 0, plain_sgd(momentum=0.9), inner_lr=A, **options)
    learner.personalize(QUERY.visit(W, batch_size=batch_size))
    expected = W
    for _ in range(steps):
        expected = expected - A * QUERY.slope(expected)
    np.testing.assert_allclose(learner.dump()["w"], expected, rtol=1e-12)


def test_mamls_support_and_query_are_disjoint_and_every_image_is_a_query_once():
    problem = Problem(0, images=23)
    problem.y = np.arange(23)
    episodes = list(on_a_line(Maml, W, plain_sgd()).episodes(problem.feed(batch_size=4)))
    labels = [[set(batch.labels.tolist()) for batch in episode] for episode in episodes]
    assert not any(query & support for query, support in labels)
    assert sorted(label for query, _ in labels for label in query) == list(range(23))


def test_per_fedavg_draws_its_three_batches_independently():
    problem = Problem(0, images=40)
    problem.y = np.arange(40)
    learner = on_a_line(PerFedAvg, W, plain_sgd(), hessian_free=True)
    episodes = list(learner.episodes(problem.feed(batch_size=8)))
    assert len(episodes) == 5
    assert len({tuple(batch.labels.tolist()) for each in episodes for batch in each}) == 15


def smooth_network():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(*layers).double()


def random_batches():
    torch.manual_seed(1)
    return [Batch(torch.randn(6, 1, 3, 3).double(), torch.randint(3, (6,))) for _ in range(2)]


@pytest.mark.parametrize(
    ("method", "options"),
    [(Maml, {"inner_steps": 2}), (PerFedAvg, {"hessian_free": True, "delta": 1e-5})],
)
def test_meta_gradients_match_finite_differences(method, options):
    query, support = random_batches()
    network = smooth_network()
    start = parameters_to_vector(network.parameters()).detach()

    def loss_after_adapting(vector):
        vector_to_parameters(vector.clone(), network.parameters())
        sgd = torch.optim.SGD(network.parameters(), lr=A)
        for _ in range(options.get("inner_steps", 1)):
            sgd.zero_grad()
            F.cross_entropy(network(support.images), support.labels).backward()
            sgd.step()
        return F.cross_entropy(network(query.images), query.labels).item()

    expected = [
        (loss_after_adapting(start + nudge) - loss_after_adapting(start - nudge)) / 2e-6
        for nudge in 1e-6 * torch.eye(len(start), dtype=torch.float64)
    ]
    learner = method(smooth_network(), plain_sgd(), inner_lr=A, **options)
    episode = (query, support, support) if method is PerFedAvg else (query, support)
    found = torch.cat([slope.flatten() for slope in learner.meta_gradient(episode)[1]])
    np.testing.assert_allclose(found, expected, atol=1e-8)


@pytest.mark.parametrize(("method", "options"), [(Maml, {}), (PerFedAvg, {"hessian_free": True})])
def test_only_the_query_pass_updates_running_statistics(method, options):
    query, support = random_batches()
    learner = method(smooth_network(), plain_sgd(), inner_lr=1e-12, **options)
    learner.meta_gradient((query, support, support)[: 2 + len(options)])
    once = smooth_network()
    once(query.images)
    torch.testing.assert_close(learner.network.state_dict(), once.state_dict())
