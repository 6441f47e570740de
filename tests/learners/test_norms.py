from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch
from torch import nn

from fednas.learners.norms import measure_norms
from fednas.learners.supervised import Learner
from fednas.models.architecture import Sampled, SearchNetwork
from fednas.models.derived import DerivedNetwork
from fednas.models.levels import portable
from fednas.models.spec import NetworkSpec
from fednas.spaces import genotype_text
from tests.learners import plain

SPEC = NetworkSpec(1, (8, 8), plain.CLASSES)
NETWORKS = {
    "supernet": lambda: SearchNetwork(SPEC, 2, 1),
    "sampled": lambda: SearchNetwork(SPEC, 2, 1, relaxation=Sampled),
    "derived": lambda: DerivedNetwork(SPEC, 2, 3, genotype_text.load("DARTS_V2"), drop_path=0.5),
}


def test_the_statistics_are_the_batches_own_weighted_by_images():
    network, batches = plain.network(), list(plain.feed(11).shuffled())
    linear, norm = network[1], network[2]
    norm.running_mean += 100
    measure_norms(network, batches)
    inputs = [linear(batch.images.flatten(1)).detach() for batch in batches]
    torch.testing.assert_close(norm.running_mean, torch.cat(inputs).mean(0))
    torch.testing.assert_close(norm.running_var, sum(len(x) * x.var(0) for x in inputs) / 11)
    assert (norm.momentum, norm.training) == (0.1, False)


def test_dropout_does_not_widen_the_statistics():
    network = nn.Sequential(nn.Flatten(), nn.Dropout(0.5), nn.BatchNorm1d(64)).double()
    (batch,) = plain.feed(10, batch_size=10).shuffled()
    measure_norms(network, [batch])
    torch.testing.assert_close(network[2].running_var, batch.images.flatten(1).var(0))


@pytest.mark.parametrize("level", [nullcontext, portable])
@pytest.mark.parametrize("name", NETWORKS)
def test_stale_statistics_leave_no_trace(name, level):
    torch.manual_seed(0)
    network, batches = NETWORKS[name]().double(), list(plain.feed(11).shuffled())
    stale = deepcopy(network)
    for key, buffer in stale.named_buffers():
        if "running" in key:
            buffer += 5
    with level():
        for each in (network, stale):
            measure_norms(each, batches)
        torch.testing.assert_close(stale(batches[0].images), network(batches[0].images))


@pytest.mark.parametrize(
    ("refresh", "epochs", "moves"), [(True, 1, True), (False, 1, False), (True, 0, False)]
)
def test_a_refresh_moves_statistics_alone_and_only_where_clients_adapt(refresh, epochs, moves):
    learner = Learner(plain.network(), plain.training(refresh_norms=refresh, adapt_epochs=epochs))
    visit = plain.visit(learner, plain.feed())
    learner.refresh_norms(visit)
    after = dict(learner.dump())
    changed = {name for name, was in visit.shared.items() if not torch.equal(was, after[name])}
    buffers = {name for name, _ in learner.network.named_buffers()}
    assert changed == (buffers if moves else set())
