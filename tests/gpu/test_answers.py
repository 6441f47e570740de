import copy

import pytest
import torch
from torch import nn

from fednas.check.cases import Case
from fednas.check.compare import compare
from fednas.models.pooling import AveragePool
from fednas.seeding import CPU, seeded_torch, stream
from fednas.site.blueprint import LearnerSpec
from fednas.tensors import Port, Tensors
from tests.check.jobs import BY_NAME, started


@pytest.mark.parametrize("name", BY_NAME)
def test_it_agrees_with_float64(gpu, name):
    assert compare(BY_NAME[name], gpu).fault is None


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="this torch's pool is right")
def test_the_check_finds_the_real_pooling_fault(gpu, monkeypatch):
    monkeypatch.setattr(AveragePool, "forward", nn.AvgPool2d.forward)
    assert compare(BY_NAME["fedavg, derived"], gpu).errors["gradients"] > 0.1


@pytest.mark.parametrize("shape", [(2, 1, 5, 6), (2, 3, 5, 6), (2, 3, 1, 1)])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_average_pools_gradient(gpu, shape, stride):
    def slope(device):
        x = torch.empty(shape, device=device, memory_format=torch.channels_last).fill_(1)
        pooled = AveragePool(3, stride, 1, count_include_pad=False)(x.requires_grad_())
        weights = torch.arange(pooled.numel(), device=device).view(pooled.shape)
        return torch.autograd.grad((pooled * weights).sum(), x)[0].cpu()

    torch.testing.assert_close(slope(gpu), slope(CPU))


@pytest.mark.parametrize("counter", ["first", "last"])
def test_a_port_copies_tensors_of_several_types(gpu, counter):
    values = {counter: torch.tensor([7, 9]), "floats": torch.rand(5), "half": torch.ones(2).half()}
    live = {name: torch.zeros_like(each, device=gpu) for name, each in values.items()}
    port = Port(live)
    port.load(Tensors.of(values))
    torch.testing.assert_close(live, values, check_device=False, rtol=0, atol=0)
    assert port.dump().sha256() == Tensors.of(values).sha256()


def relative_error(found, expected):
    found, expected = (torch.cat([x.flatten().cpu() for x in each]) for each in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


def smooth(spec):
    layers = nn.Conv2d(3, 64, 3), nn.Tanh(), nn.Conv2d(64, 64, 3), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(64 * 8 * 6, spec.classes))


def test_scoring_and_the_hessian_product_keep_clear_of_tf32(gpu, tmp_path):
    case = Case(
        "", {"name": f"{__name__}.smooth"}, LearnerSpec(target="fednas.learners.meta.PerFedAvg")
    )
    worker, task = started(case, tmp_path, gpu)
    job = worker.prepare_job(task, {})
    learner, feed = job.learner, job.visit.feed
    exact, batch = copy.deepcopy(learner).to(CPU, torch.float64), next(feed.in_order())
    wide = batch._replace(images=batch.images.to(CPU, torch.float64), labels=batch.labels.cpu())
    assert relative_error([learner.logits(feed)], [exact.network(wide.images)]) < 1e-5

    slope = exact.gradient_at(exact.weights, wide, create_graph=True)
    vector = [each.detach() for each in slope]
    expected = torch.autograd.grad(slope, exact.weights, vector)
    found = learner.hessian_times([each.to(gpu, torch.float32) for each in vector], batch)
    assert relative_error(found, expected) < 2e-3


@pytest.mark.parametrize("name", [name for name in BY_NAME if "sampled" not in name])
def test_a_step_never_waits_for_the_gpu(gpu, tmp_path, name):
    worker, task = started(BY_NAME[name], tmp_path, gpu)
    for _ in range(2):
        worker.answer(task, {})
    job = worker.prepare_job(task, {})
    learner, feed = job.learner, job.visit.feed
    before = learner.dump()
    torch.cuda.set_sync_debug_mode("error")
    try:
        learner.training_step(next(learner.batches(feed)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert learner.dump().sha256() != before.sha256()


def test_draws_follow_the_seed_and_leave_the_callers_generator(gpu):
    def draw(seed):
        with seeded_torch(stream(seed), gpu):
            return torch.rand(4, device=gpu).tolist()

    before = torch.cuda.get_rng_state(gpu)
    assert draw(0) == draw(0) != draw(1)
    assert torch.equal(torch.cuda.get_rng_state(gpu), before)
