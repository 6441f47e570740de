"""A small client in float64, for comparing learners with loops written out by hand."""

import numpy as np
import torch
from torch import nn

from fednas.data.augment import Augmentation
from fednas.data.batches import Feed
from fednas.data.images import Shard
from fednas.learners.supervised import Visit
from fednas.learners.trainer import ClientTrainer
from fednas.learners.training import Training
from fednas.seeding import CPU

CLASSES = 3


class InFloat64(Augmentation):
    def normalise(self, pixels):
        return pixels.double() / 128 - 1


def feed(images=10, batch_size=4, client=0):
    rng = np.random.default_rng(client)
    pixels = rng.integers(256, size=(images, 1, 8, 8), dtype=np.uint8)
    shard = Shard(np.arange(images), rng.integers(CLASSES, size=images))
    return Feed(pixels, shard, InFloat64(), batch_size, CPU, 0, client)


def training(**changes):
    return Training(**{"rounds": 4, "local_epochs": 2, "batch_size": 4, "lr": 0.1} | changes)


def network(dropout=0.0):
    torch.manual_seed(0)
    layers = nn.Flatten(), nn.Linear(64, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Dropout(dropout)
    return nn.Sequential(*layers, nn.Linear(5, CLASSES)).double()


def visit(learner, feed, round=1, trainer=None):
    return Visit(round, learner.dump(), None, feed, trainer or ClientTrainer(CPU))


class Sgd:
    """Clipping, weight decay and momentum, in that order."""

    def __init__(self, weights, clip):
        self.weights, self.clip = list(weights), clip
        self.velocities = [torch.zeros_like(weight) for weight in self.weights]
        self.clipped = []

    def step(self, loss, lr):
        gradients = torch.autograd.grad(loss, self.weights)
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm().item()
        self.clipped.append(norm > self.clip)
        scale = min(1, self.clip / (norm + 1e-6))
        with torch.no_grad():
            for weight, velocity, g in zip(self.weights, self.velocities, gradients, strict=True):
                velocity.copy_(0.9 * velocity + scale * g + 3e-4 * weight)
                weight -= lr * velocity


def assert_close(tensors, network):
    expected = dict(network.state_dict())
    torch.testing.assert_close(dict(tensors), expected, rtol=1e-7, atol=1e-9)
