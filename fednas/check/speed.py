"""A measure of how fast a device runs the DARTS search step, at the FedNAS paper's size."""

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
    """Time search steps on random images, and return the images per second as a line of text."""
    batch_size = 16 if device.type == "cpu" else 64
    network = SearchNetwork(NetworkSpec(3, (SIDE, SIDE), CLASSES), CHANNELS, CELLS)
    settings = Training(rounds=1, local_epochs=1, batch_size=batch_size, lr=0.025)
    learner = SearchLearner(network, settings, SearchRules()).to(device)
    learner.configure_optimizers()
    images = torch.randn(batch_size, 3, SIDE, SIDE)
    labels = torch.randint(CLASSES, [batch_size])
    batch = Batch(images.to(device), labels.to(device))

    def time_steps(steps: int) -> float:
        """Run that many search steps, and return the seconds that they took."""
        started = time.perf_counter()
        for _ in range(steps):
            learner.training_step((batch, batch))
        learner.weights[0].sum().item()  # waits for the device
        return time.perf_counter() - started

    time_steps(1)  # compiles or chooses the kernels
    steps = 1
    while (seconds := time_steps(steps)) < ENOUGH_SECONDS:
        steps *= 4
    return (
        f"{steps * batch_size / seconds:,.1f} images per second in a search at "
        f"C={CHANNELS} L={CELLS}, {SIDE} px, batch {batch_size}"
    )
