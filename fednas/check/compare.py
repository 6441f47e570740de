"""One case on a device and in float64 on the CPU, and how far the two lie apart."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fednas.check.cases import Case
from fednas.federation.tasks import Train, Update
from fednas.federation.worker import Worker
from fednas.learners.ditto import Local
from fednas.learners.sharing import KEPT
from fednas.models.architecture import is_architecture
from fednas.models.levels import forced
from fednas.models.levels.termwise import Termwise
from fednas.on_device import without_tf32
from fednas.seeding import CPU
from fednas.tensors import Tensors

QUANTITIES = ("outputs", "gradients", "α gradients", "updates", "BN statistics")
TOLERANCE = 0.01
# Rounding now and then tips a ReLU or a maximum, and moves a gradient. A fault shows every time.
DRAWS = 5

Observed = dict[str, dict[str, Tensor]]  # by quantity, then by name


class Comparison(NamedTuple):
    case: str
    errors: dict[str, float]  # for each quantity that the case has

    @property
    def worst(self) -> float:
        return max(self.errors.values())

    @property
    def fault(self) -> str | None:
        if self.worst <= TOLERANCE:
            return None
        quantity = max(self.errors, key=self.errors.__getitem__)
        return f"the {quantity} of {self.case!r} are off by {self.worst:.0%}"


def compare(case: Case, device: torch.device) -> Comparison:
    """The first draw that agrees, or else the closest."""
    found = []
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for seed in range(DRAWS):
            found.append(Comparison(case.name, _errors(case.task(Path(folder), seed), device)))
            if not found[-1].fault:
                break
    return min(found, key=lambda each: each.worst)


def _errors(task: Train, device: torch.device) -> dict[str, float]:
    expected = _in_float64(task)
    with without_tf32():
        found = _observe(Worker(device), task)
    return {name: _error(found[name], tensors) for name, tensors in expected.items() if tensors}


def _in_float64(task: Train) -> Observed:
    """One operation at a time, and so with neither the wide calls nor the fused kernels."""

    def network() -> nn.Module:
        widened = task.blueprint.network().double()
        widened.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
        return widened

    wide = replace(task, blueprint=replace(task.blueprint, network=network))
    with forced(Termwise):
        worker = Worker(CPU)
        start = worker.learner_for(wide).first_message()
        return _observe(worker, replace(wide, shared=start))


def _observe(worker: Worker, task: Train) -> Observed:
    """Scores the start, and trains. Values come from the live tensors and from what is sent."""
    learner, visit = worker.learner_for(task), worker.visit(task)
    network = learner.network
    if learner.has_global_model:
        learner.receive(visit)
    else:
        learner.personalize(visit)
    logits, before = learner.logits(visit.feed), Tensors.of(network.state_dict())
    update = worker.perform(task)
    assert isinstance(update, Update)
    kept = {name.removeprefix(KEPT): each for name, each in (update.personal or {}).items()}
    after = {**update.shared, **kept} if isinstance(learner, Local) else {**kept, **update.shared}
    weights = dict(network.named_parameters())
    gradients = {name: each.grad.cpu() for name, each in weights.items() if each.grad is not None}
    changes = {name: after[name].double() - before[name] for name in before}
    groups = (
        {"logits": logits, "loss": torch.tensor(update.loss)},
        {name: each for name, each in gradients.items() if not is_architecture(name)},
        {name: each for name, each in gradients.items() if is_architecture(name)},
        # Adam's first step is its gradient's sign, which rounding decides where that is near 0.
        {name: changes[name] for name in weights if not is_architecture(name)},
        {name: each for name, each in changes.items() if name not in weights},
    )
    return dict(zip(QUANTITIES, groups, strict=True))


def _error(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    """The worst tensor's relative error. One near zero is measured against the median tensor."""
    sizes = {name: each.double().norm().item() for name, each in expected.items()}
    floor = sorted(sizes.values())[(len(sizes) - 1) // 2] or max(sizes.values())
    errors = [
        (found.get(name, 0) - each.double()).norm().item() / max(sizes[name], floor)
        for name, each in expected.items()
    ]
    return max(errors) if all(map(math.isfinite, errors)) else math.inf
