"""Runs one case of the device check on a device and in float64 on the CPU, and compares the two.

A case is a small training task. Its blueprint says which network to build and how to train it, and
a worker carries that out as a client would. α is a supernet's architecture parameters.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fednas.check.cases import Case
from fednas.learners.ditto import Local
from fednas.models.architecture import is_architecture
from fednas.models.levels import forced
from fednas.models.levels.termwise import Termwise
from fednas.on_device import without_tf32
from fednas.seeding import CPU
from fednas.site.blueprint import Blueprint
from fednas.site.training import Train
from fednas.site.worker import Worker
from fednas.tensors import Tensors

QUANTITIES = ("outputs", "gradients", "α gradients", "updates", "BN statistics")
TOLERANCE = 0.01  # the largest relative error that passes
# The number of seeds to try. Rounding now and then tips a ReLU or a maximum, and so moves a
# gradient, but a faulty device is wrong every time.
DRAWS = 5

Observed = dict[str, dict[str, Tensor]]  # by quantity, then by the tensor's name


class CaseErrors(NamedTuple):
    """How far a device's results for one case lie from the float64 reference."""

    case: str  # its name
    errors: dict[str, float]  # the relative error of each quantity that the case has

    @property
    def worst(self) -> float:
        """The largest relative error of any quantity."""
        return max(self.errors.values())

    @property
    def fault(self) -> str | None:
        """A description of the worst mismatch, or None if all is within the tolerance."""
        if self.worst <= TOLERANCE:
            return None
        quantity = max(self.errors, key=self.errors.__getitem__)
        return f"the {quantity} of {self.case!r} are off by {self.worst:.0%}"


def compare(case: Case, device: torch.device) -> CaseErrors:
    """Run a case on `device` and in float64 on the CPU, with new seeds until the two agree.

    Returns:
        The first comparison within the tolerance, or else the closest of `DRAWS` tries.
    """
    comparisons = []
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for seed in range(DRAWS):
            errors = _measure_errors(case, Path(folder), seed, device)
            comparisons.append(CaseErrors(case.name, errors))
            if not comparisons[-1].fault:
                break
    return min(comparisons, key=lambda comparison: comparison.worst)


class _Float64Blueprint(Blueprint):
    """A blueprint whose network computes in float64, to serve as the reference."""

    def new_network(self) -> nn.Module:
        """Build the usual network in float64, with a hook that converts its input too."""
        network = super().new_network().double()
        network.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
        return network


def _measure_errors(case: Case, folder: Path, seed: int, device: torch.device) -> dict[str, float]:
    """Run the case on `device` and as the reference, and return each quantity's relative error.

    Args:
        folder: A temporary folder for the case's images.
        seed: Decides those images and the initial weights.
    """
    holdings = case.holdings(folder, seed)
    blueprint = case.blueprint(seed)
    # The reference runs one PyTorch operation at a time, and so shares no fast path with a device.
    with forced(Termwise):
        expected = _observe(Worker(holdings, CPU), _Float64Blueprint(**dict(blueprint)))
    with without_tf32():
        actual = _observe(Worker(holdings, device), blueprint)
    return {
        quantity: _relative_error(actual[quantity], tensors)
        for quantity, tensors in expected.items()
        if tensors
    }


def _observe(worker: Worker, blueprint: Blueprint) -> Observed:
    """Let the worker predict and then train for one round, and collect each of `QUANTITIES`.

    Gradients come from the network itself, and updates from what the client would send.
    """
    task = Train(site=0, stage="check", round=1, blueprint=blueprint)
    visit, learner, *_ = worker.prepare_job(task, {})
    network = learner.network
    if learner.has_global_model:
        learner.receive(visit)
    else:
        learner.personalize(visit)
    logits = learner.logits(visit.feed)
    before = Tensors.of(network.state_dict())
    shared, personal, loss = learner.train_round(visit)
    after = {**before, **shared}  # a learner may leave out what it has not trained
    if isinstance(learner, Local):
        after.update(personal or {})

    parameters = dict(network.named_parameters())
    outputs = {"logits": logits, "loss": torch.tensor(loss)}
    weight_gradients: dict[str, Tensor] = {}
    alpha_gradients: dict[str, Tensor] = {}
    for name, parameter in parameters.items():
        if parameter.grad is not None:
            gradients = alpha_gradients if is_architecture(name) else weight_gradients
            gradients[name] = parameter.grad.cpu()
    changes = {name: after[name].double() - before[name] for name in before}
    # α's update is left out: Adam's first step is the gradient's sign, which near 0 is rounding.
    updates = {name: changes[name] for name in parameters if not is_architecture(name)}
    statistics = {name: change for name, change in changes.items() if name not in parameters}
    groups = (outputs, weight_gradients, alpha_gradients, updates, statistics)
    return dict(zip(QUANTITIES, groups, strict=True))


def _relative_error(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    """Return the largest ‖actual − expected‖ / ‖expected‖ among the named tensors.

    A tensor whose norm is below the median is measured against the median norm instead. A missing
    tensor counts as zeros, and a NaN as an infinite error.
    """
    norms = {name: tensor.double().norm().item() for name, tensor in expected.items()}
    floor = sorted(norms.values())[(len(norms) - 1) // 2]
    if floor == 0:
        floor = max(norms.values())
    errors = [
        (actual.get(name, 0) - tensor.double()).norm().item() / max(norms[name], floor)
        for name, tensor in expected.items()
    ]
    return max(errors) if all(map(math.isfinite, errors)) else math.inf
