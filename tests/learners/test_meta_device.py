"""Every learner's step on the `meta` device.

It takes the branches that a GPU takes, refuses a CPU tensor that is mixed in, and has no values to
give, so any wait for the device is an error.
"""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fednas.check.cases import CASES
from fednas.data.batches import Feed
from fednas.tensors import Port

META = torch.device("meta")


class Watch(TorchFunctionMode):
    """Lists the copies from the host, and the calls that a GPU gets wrong or runs slowly."""

    def __init__(self):
        super().__init__()
        self.copies, self.unsafe, self.waits = [], [], 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if function is torch.Tensor.tolist and arguments[0].is_meta:  # a sampled search's picks
            self.waits += 1
            return torch.arange(arguments[0].numel()).remainder(8).view(arguments[0].shape).tolist()
        result = function(*arguments, **keywords)
        from_data = function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        given = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
        if getattr(result, "is_meta", False) and (from_data or any(x.is_cpu for x in given)):
            self.copies.append(function)
        if function is F.adaptive_avg_pool2d and arguments[1] != (1, 1):
            self.unsafe.append("an adaptive pool whose sizes need not divide")
        if function is F.batch_norm and any(keywords[name] is None for name in ("weight", "bias")):
            self.unsafe.append("a BatchNorm that cuDNN does not take")
        return result


@pytest.fixture(autouse=True)
def unfused(monkeypatch):
    """The optimizers have no fused kernel for this device."""

    def without_fusing(optimizer):
        return lambda *arguments, fused, **options: optimizer(*arguments, **options, foreach=True)

    for name in ("SGD", "AdamW"):
        monkeypatch.setattr(torch.optim, name, without_fusing(getattr(torch.optim, name)))


# DenseNet has only torchvision's own layers, and takes long on this device.
@pytest.mark.parametrize(
    "case", [case for case in CASES if "densenet" not in case.name], ids=lambda case: case.name
)
def test_a_step_needs_nothing_from_the_host_but_its_batches(case, tmp_path):
    if "cells" in case.network and case.name not in ("fedavg, derived", "fednas, search=dense"):
        case = replace(case, network=case.network | {"cells": 1})  # those two have both kinds
    blueprint, holdings = case.blueprint(0), case.holdings(tmp_path, 0)
    learner = blueprint.build().to(META)
    # What Ditto and SCAFFOLD set at the start of a round.
    learner.anchor = learner.corrections = [weight.detach() for weight in learner.weights]
    if case.name.startswith(("fedrod", "fedproto", "feddbe")):  # and what these do
        learner.global_means = torch.zeros_like(learner.linear_head.weight)
        learner.log_counts = learner.global_means.sum(1)
        learner.agreed_mean = learner.running_mean = learner.global_means.sum(0)
        learner.is_known, learner.has_agreed_mean = learner.global_means.any(1), True
    learner.configure_optimizers()
    learner._class_counts = torch.ones(case.spec.classes).numpy()
    feed = Feed(holdings.pixels.open(), holdings.clients[0].train, blueprint.augment, 8, META, 0, 0)
    with Watch():  # the first step sends the constants
        learner.training_step(next(learner.batches(feed)))

    with Watch() as loading:
        batch = next(learner.batches(feed))
    with Watch() as step:
        learner.training_step(batch)

    # Images and labels; and the draws of the crop, the shift, the flip and the cutout's two sides.
    batches = len(tree_leaves(batch)) // 2
    assert len(loading.copies) == batches * (2 + 5)
    passes = 3 if "sampled" in case.name else 0
    assert len(step.copies) == passes + ("class_weights" in case.options)
    assert (step.waits, step.unsafe) == (passes, [])
    assert any(weight.grad is not None and weight.grad.is_meta for weight in learner.weights)


def test_a_port_never_copies_to_targets_of_several_types(monkeypatch):
    types, copy = [], torch._foreach_copy_

    def watched(targets, sources):
        types.append({each.dtype for each in targets})
        copy(targets, sources)

    monkeypatch.setattr(torch, "_foreach_copy_", watched)
    port = Port(torch.nn.BatchNorm2d(3).state_dict())
    port.load(port.dump())
    assert sorted(map(len, types)) == [1] * len(types)
    assert set.union(*types) == {torch.float32, torch.int64}
