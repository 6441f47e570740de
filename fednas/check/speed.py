"""How fast a device takes the paper's search step."""

import time

import torch

from fednas.data.batches import Batch
from fednas.learners.search import SearchLearner, SearchRules
from fednas.learners.training import Training
from fednas.models.architecture import SearchNetwork
from fednas.models.spec import NetworkSpec

CHANNELS, CELLS, SIDE, CLASSES = 16, 8, 32, 10
ENOUGH_SECONDS = 1.0


def search_speed(device: torch.device) -> str:
    images = 16 if device.type == "cpu" else 64
    network = SearchNetwork(NetworkSpec(3, (SIDE, SIDE), CLASSES), CHANNELS, CELLS)
    settings = Training(rounds=1, local_epochs=1, batch_size=images, lr=0.025)
    learner = SearchLearner(network, settings, SearchRules()).to(device)
    learner.configure_optimizers()
    drawn = torch.randn(images, 3, SIDE, SIDE), torch.randint(CLASSES, [images])
    batch = Batch(*(each.to(device) for each in drawn))

    def seconds(steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            learner.training_step((batch, batch))
        learner.weights[0].sum().item()  # waits for the device
        return time.perf_counter() - started

    seconds(1)  # compiles or chooses the kernels
    steps = 1
    while (taken := seconds(steps)) < ENOUGH_SECONDS:
        steps *= 4
    return (
        f"{steps * images / taken:,.1f} images per second in a search at C={CHANNELS} L={CELLS}, "
        f"{SIDE} px, batch {images}"
    )
