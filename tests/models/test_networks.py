"""What the rest of FedNAS relies on, whichever level runs."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fednas.data.batches import Batch
from fednas.learners.search import SearchLearner, SearchRules
from fednas.learners.training import Training
from fednas.models.architecture import Dense, Partial, Sampled, SearchNetwork
from fednas.models.derived import DerivedNetwork
from fednas.models.size import count_macs, count_parameters
from fednas.models.space import EDGES, OPERATIONS, edge_name
from fednas.models.spec import NetworkSpec
from fednas.spaces.genotype import PUBLISHED
from fednas.tensors import Port
from tests.models import plain
from tests.models.genotypes import EVERY_OPERATION

CIFAR, TINY = NetworkSpec(3, (32, 32), 10), NetworkSpec(1, (8, 8), 3)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_published_parameter_counts():
    search = SearchNetwork(CIFAR, 16, 8)

    assert count_parameters(search) == 1_930_618
    assert search.architecture.alpha.numel() == 224
    assert count_parameters(DerivedNetwork(CIFAR, 16, 8, PUBLISHED["FedNAS_V1"])) == 337_626
    darts = DerivedNetwork(CIFAR, 36, 20, PUBLISHED["DARTS_V2"], auxiliary=True)
    assert count_parameters(darts) == 3_349_342


@pytest.mark.parametrize("relaxation", [None, Dense, Partial])
def test_macs_are_half_of_the_flops_that_pytorch_counts_in_the_plain_network(relaxation):
    spec = NetworkSpec(2, (9, 12), 3)
    if relaxation is None:
        fast, mixing = DerivedNetwork(spec, 4, 3, EVERY_OPERATION), ()
        oracle = plain.DerivedNetwork(spec, 4, 3, EVERY_OPERATION)
    else:
        fast = SearchNetwork(spec, 4, 3, relaxation=relaxation)
        oracle = plain.Supernet(spec, 4, 3, OPERATIONS, relaxation.channel_groups)
        mixing = (fast.architecture(),)
    with FlopCounterMode(display=False) as counter:
        oracle.eval()(torch.zeros(1, 2, 9, 12), *mixing)

    assert 2 * count_macs(fast, spec) == counter.get_total_flops()


def test_a_port_loads_and_dumps_what_the_kernels_use():
    network, other = (SearchNetwork(TINY, 2, 1) for _ in range(2))
    port, images = Port(network.state_dict()), torch.randn(3, 1, 8, 8)
    network(images)

    port.load(Port(other.state_dict()).dump())

    assert torch.equal(network(images), other(images))
    assert port.dump().sha256() == Port(other.state_dict()).dump().sha256()


def test_the_same_bits_whatever_ran_before():
    network, images = SearchNetwork(TINY, 2, 1), torch.randn(3, 1, 8, 8)

    def trained_on(images):
        twin = copy.deepcopy(network)
        twin(images).square().sum().backward()
        return [weight.grad for weight in twin.parameters()] + list(twin.buffers())

    first = trained_on(images)
    spoiled = trained_on(torch.full((19, 1, 8, 8), torch.nan))  # fills the memory that is reused

    assert spoiled[-2].isnan().all()
    assert all(map(torch.equal, trained_on(images), first))


def test_two_passes_can_be_open_at_once():
    network = DerivedNetwork(TINY, 2, 3, EVERY_OPERATION).double()
    batches = [torch.randn(size, 1, 8, 8, dtype=torch.float64) for size in (3, 10)]
    weights = list(network.parameters())

    losses = [network(images).square().sum() for images in batches]
    together = torch.autograd.grad(sum(losses), weights)

    apart = [torch.autograd.grad(network(images).square().sum(), weights) for images in batches]
    torch.testing.assert_close(together, [a + b for a, b in zip(*apart, strict=True)])


def test_a_weight_that_changes_before_the_backward_pass_is_refused():
    network = DerivedNetwork(TINY, 2, 1, EVERY_OPERATION)
    loss = network(torch.randn(2, 1, 8, 8)).sum()
    with torch.no_grad():
        network.cells[0].newer.conv.weight += 1

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_candidates_that_were_not_sampled_get_no_momentum_and_no_decay():
    network = SearchNetwork(TINY, 2, 1, relaxation=Sampled)
    settings = Training(rounds=1, local_epochs=1, batch_size=4, lr=0.1, weight_decay=0.1)
    learner = SearchLearner(network, settings, SearchRules(alpha_lr=0))
    learner.configure_optimizers()
    batch = Batch(torch.randn(4, 1, 8, 8), torch.arange(4) % 3)

    for _ in range(3):
        before = learner.dump()
        learner.training_step((batch, batch))
        after, picks = learner.dump(), network.architecture()["reduce"].picks
        picked = {
            f"edges.{edge_name(*edge)}.{OPERATIONS[pick]}."
            for edge, pick in zip(EDGES, picks, strict=True)
        }
        for name in (name for name in after if ".edges." in name):
            changed = not torch.equal(before[name], after[name])
            assert changed == any(part in name for part in picked), name


def test_drop_path_ramps_and_is_for_training_only():
    network = DerivedNetwork(TINY, 2, 1, EVERY_OPERATION, drop_path=0.5, ramp_drop_path=True)
    images = torch.randn(8, 1, 8, 8)

    network.anneal(0)
    assert torch.equal(network(images), network(images))
    network.anneal(0.5)
    assert network.drop_path == 0.25
    assert not torch.equal(network(images), network(images))
    network.eval()
    assert torch.equal(network(images), network(images))


def test_a_tensor_starts_the_same_in_every_genotype_that_has_it():
    states = []
    for genotype in PUBLISHED.values():
        torch.manual_seed(0)
        states.append(DerivedNetwork(TINY, 2, 3, genotype).state_dict())
    shared = states[0].keys() & states[1].keys()

    assert any("depthwise" in name for name in shared)
    assert all(torch.equal(states[0][name], states[1][name]) for name in shared)
