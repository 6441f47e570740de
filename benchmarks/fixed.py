"""The baselines' networks against torch's own convolutions: `python -m benchmarks.fixed`.

The two take turns, and each time is the quickest turn's, in CPU seconds on one thread.
"""

import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch
from torch import nn

from benchmarks.step import CLASSES, table
from fednas.data.batches import Batch
from fednas.learners.norms import measure_norms
from fednas.learners.supervised import Learner
from fednas.learners.training import Training
from fednas.models.baselines import resnet18
from fednas.models.resnet import WIDTHS, ResNet, StageWidths, resnet8
from fednas.models.spec import NetworkSpec

BATCH, TURNS = 32, 5
WHOLE = partial(ResNet, stages=[StageWidths(width, [width, width]) for width in WIDTHS])
CASES: list[tuple[str, Callable[[NetworkSpec], nn.Module], int, bool]] = [
    ("`resnet18`", resnet18, 32, False),
    ("`resnet18`, with ImageNet's stem", resnet18, 64, True),
    ("`space=resnet`, whole and with that stem", WHOLE, 64, True),
    ("`resnet8`", resnet8, 16, False),
]


def with_stock_convolutions(network: nn.Module) -> nn.Module:
    network = deepcopy(network)
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            module.__class__ = nn.Conv2d
    return network


def jobs(network: nn.Module, batch: Batch) -> list[Callable[[], object]]:
    learner = Learner(network, Training(rounds=1, local_epochs=1, batch_size=BATCH, lr=0.01))
    learner.configure_optimizers()
    return [
        lambda: learner.train().training_step(batch),
        torch.no_grad()(lambda: network.eval()(batch.images)),
        lambda: measure_norms(network, [batch]),
    ]


def seconds(job: Callable[[], object]) -> float:
    began = time.process_time()
    job()
    return time.process_time() - began


def row(name: str, make: Callable[[NetworkSpec], nn.Module], side: int, stem: bool) -> list[str]:
    network = make(NetworkSpec(3, (side, side), CLASSES, "batch", stem))
    batch = Batch(torch.randn(BATCH, 3, side, side), torch.randint(CLASSES, [BATCH]))
    cells = [f"{name}, {side} px"]
    for pair in zip(
        jobs(with_stock_convolutions(network), batch), jobs(network, batch), strict=True
    ):
        turns = [list(map(seconds, pair)) for _ in range(TURNS)]
        stock, ours = map(min, zip(*turns, strict=True))
        cells.append(f"{BATCH / ours:,.0f} ({stock / ours:.2f}×)")
    return cells


def main() -> None:
    torch.set_num_threads(1)
    header = "Network | Training | Scoring | Measuring BN"
    table("Images per second", header, (row(*case) for case in CASES))


if __name__ == "__main__":
    main()
