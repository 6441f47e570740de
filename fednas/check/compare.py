"""One case on a device and in float64 on the CPU, and how far the two lie apart."""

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
            found.append(Comparison(case.name, _errors(case, Path(folder), seed, device)))
            if not found[-1].fault:
                break
    return min(found, key=lambda each: each.worst)


class _Wide(Blueprint):
    def new_network(self) -> nn.Module:
        widened = super().new_network().double()
        widened.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
        return widened


def _errors(case: Case, folder: Path, seed: int, device: torch.device) -> dict[str, float]:
    holdings, blueprint = case.holdings(folder, seed), case.blueprint(seed)
    # One operation at a time, and so with neither the wide calls nor the fused kernels.
    with forced(Termwise):
        expected = _observe(Worker(holdings, CPU), _Wide(**dict(blueprint)))
    with without_tf32():
        found = _observe(Worker(holdings, device), blueprint)
    return {name: _error(found[name], tensors) for name, tensors in expected.items() if tensors}


def _observe(worker: Worker, blueprint: Blueprint) -> Observed:
    """Scores the start, and trains. Values come from the live tensors and from what is sent."""
    task = Train(site=0, stage="check", round=1, blueprint=blueprint)
    visit, learner, *_ = worker.visit(task, {})
    network = learner.network
    if learner.has_global_model:
        learner.receive(visit)
    else:
        learner.personalize(visit)
    logits, before = learner.logits(visit.feed), Tensors.of(network.state_dict())
    shared, personal, loss = learner.train_round(visit)
    after = {**shared, **(personal or {})} if isinstance(learner, Local) else shared
    weights = dict(network.named_parameters())
    gradients = {name: each.grad.cpu() for name, each in weights.items() if each.grad is not None}
    changes = {name: after[name].double() - before[name] for name in before}
    groups = (
        {"logits": logits, "loss": torch.tensor(loss)},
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
