"""What level 1 is for: second derivatives, export, compiling and mixed precision."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call
from torch.nn import functional as F

from fednas.data.batches import Batch
from fednas.learners.search import SearchLearner, SearchRules
from fednas.learners.supervised import Learner
from fednas.learners.training import Training
from fednas.models.architecture import Dense, Sampled, SearchNetwork
from fednas.models.depthwise import depthwise
from fednas.models.derived import DerivedNetwork
from fednas.models.levels import portable
from fednas.models.spec import NetworkSpec
from tests.models.genotypes import EVERY_OPERATION

SPEC = NetworkSpec(1, (8, 9), 3)
training = partial(Training, rounds=1, local_epochs=1, batch_size=4, lr=0.1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("side", [3, 5])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("dilation", [1, 2])
def test_depthwise_and_its_two_derivatives(side, stride, dilation):
    x = torch.randn(2, 2, 5, 6, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(2, 1, side, side, dtype=torch.float64, requires_grad=True)
    expected = F.conv2d(x, weight, None, stride, dilation * (side // 2), dilation, groups=2)
    convolve = partial(depthwise, stride=stride, dilation=dilation)

    torch.testing.assert_close(convolve(x, weight), expected)
    assert gradcheck(convolve, (x, weight), fast_mode=True)
    assert gradgradcheck(convolve, (x, weight), fast_mode=True)


@pytest.mark.parametrize(
    "build",
    [
        partial(DerivedNetwork, SPEC, 2, 1, EVERY_OPERATION),
        partial(SearchNetwork, SPEC, 1, 1, ("skip_connect", "dil_conv_3x3", "avg_pool_3x3")),
    ],
    ids=["derived", "supernet"],
)
def test_second_derivatives_with_swapped_tensors(build):
    network, images = build().double(), torch.randn(3, 1, 8, 9, dtype=torch.float64)
    weights = {name: weight.detach() for name, weight in network.named_parameters()}
    directions = {name: torch.randn_like(weight) for name, weight in weights.items()}
    before = copy.deepcopy(network.state_dict())

    def along_one_line(distance):
        tensors = {name: weights[name] + distance * directions[name] for name in weights}
        tensors |= {name: buffer.clone() for name, buffer in network.named_buffers()}
        return functional_call(network, tensors, images)

    with portable():
        distance = torch.zeros((), dtype=torch.float64, requires_grad=True)
        assert gradgradcheck(along_one_line, distance, eps=1e-8, fast_mode=True)
    torch.testing.assert_close(network.state_dict(), before)


@pytest.mark.parametrize("options", [{"create_graph": True}, {"retain_graph": True}])
def test_the_fused_level_names_the_fix_for_what_it_cannot_do(options):
    network = DerivedNetwork(SPEC, 2, 1, EVERY_OPERATION)
    loss = network(torch.randn(2, 1, 8, 9)).square().sum()

    def twice():
        for _ in range(2):
            torch.autograd.grad(loss, list(network.parameters()), **options)

    with pytest.raises(RuntimeError, match=r"portable\(\)"):
        twice()


@pytest.mark.filterwarnings("ignore")
def test_export_with_a_dynamic_batch():
    from onnx.reference import ReferenceEvaluator

    network, images = DerivedNetwork(SPEC, 2, 1, EVERY_OPERATION).eval(), torch.randn(5, 1, 8, 9)
    shapes = ({0: torch.export.Dim("batch")},)

    with portable():
        program = torch.onnx.export(
            network, (images[:2].clone(),), dynamic_shapes=shapes, dynamo=True, verbose=False
        )

    (found,) = ReferenceEvaluator(program.model_proto).run(None, {"images": images.numpy()})
    np.testing.assert_allclose(found, network(images).detach(), atol=1e-4)


def test_compile_takes_the_whole_network_as_one_graph(monkeypatch):
    graphs = []

    def backend(graph, _):  # the real one needs a C++ compiler, and a minute
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    network = DerivedNetwork(SPEC, 2, 1, EVERY_OPERATION)
    batch = Batch(torch.randn(4, 1, 8, 9), torch.arange(4) % 3)
    learners = [Learner(copy.deepcopy(network), training(compile=on)) for on in (True, False)]

    losses = [learner.objective(batch) for learner in learners]

    assert len(graphs) == 1
    torch.testing.assert_close(*losses)
    assert learners[0].dump().layout == learners[1].dump().layout


@pytest.mark.parametrize("norm", ["batch", "group"])
@pytest.mark.parametrize("relaxation", [Dense, Sampled])
def test_bfloat16_rounds_the_activations_and_keeps_float32_weights(relaxation, norm):
    network = SearchNetwork(NetworkSpec(1, (8, 9), 3, norm), 2, 1, relaxation=relaxation)
    batch = Batch(torch.randn(4, 1, 8, 9), torch.arange(4) % 3)
    exact, mixed = (
        SearchLearner(copy.deepcopy(network), training(precision=precision), SearchRules())
        for precision in ("float32", "bfloat16")
    )

    assert 1e-6 < abs(mixed.objective(batch) - exact.objective(batch)) < 0.05

    mixed.configure_optimizers()
    mixed.training_step((batch, batch))
    assert mixed.dump().is_finite()
    assert {weight.dtype for weight in mixed.weights} == {torch.float32}
    assert not torch.equal(mixed.network.architecture.alpha, network.architecture.alpha)
