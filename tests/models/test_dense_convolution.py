import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fednas.models import dense_convolution
from fednas.models.architecture import SearchNetwork
from fednas.models.baselines import resnet18
from fednas.models.dense_convolution import DenseConvolution
from fednas.models.levels import portable
from fednas.models.resnet import resnet8
from fednas.models.spec import NetworkSpec


@pytest.mark.parametrize("as_product", [False, True])
@pytest.mark.parametrize(
    ("kernel", "stride", "size"), [(3, 1, (4, 4)), (3, 2, (7, 4)), (1, 2, (5, 8)), (7, 2, (1, 1))]
)
def test_it_is_torchs_convolution_up_to_second_derivatives(
    monkeypatch, as_product, kernel, stride, size
):
    monkeypatch.setattr(dense_convolution, "MANY_WEIGHTS", 0 if as_product else 10**9)
    torch.manual_seed(0)
    layer = DenseConvolution(3, 5, kernel, stride).double()
    x = torch.randn(2, 3, *size, dtype=torch.float64, requires_grad=True)

    def derivatives(y):
        first = torch.autograd.grad(y.sin().sum(), (x, layer.weight), create_graph=True)
        total = sum(each.square().sum() for each in first)
        return y, *first, *torch.autograd.grad(total, (x, layer.weight))

    expected = derivatives(F.conv2d(x, layer.weight, None, stride, kernel // 2))
    torch.testing.assert_close(derivatives(layer(x)), expected)


def test_resnet18_still_computes_what_torchvisions_does():
    from torchvision import models

    torch.manual_seed(0)
    ours, theirs = (
        resnet18(NetworkSpec(3, (64, 64), 4, "batch", True)),
        models.resnet18(num_classes=4),
    )
    theirs.load_state_dict(ours.state_dict())
    images = torch.randn(3, 3, 64, 64)
    torch.testing.assert_close(ours(images), theirs(images), atol=1e-4, rtol=1e-4)


class StridedPointwise(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.convolution.default:
            self.count += args[1].shape[2] == 1 and args[3][0] > 1
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("make", [resnet8, resnet18, lambda spec: SearchNetwork(spec, 2, 3)])
def test_no_network_meets_the_kernel_that_can_crash(make):
    network = make(NetworkSpec(3, (8, 8), 4))
    with portable(), StridedPointwise() as seen:
        network(torch.randn(2, 3, 8, 8))
        F.conv2d(torch.ones(1, 1, 2, 2), torch.ones(1, 1, 1, 1), stride=2)
    assert seen.count == 1
