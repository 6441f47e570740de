"""A client with a quadratic loss, on which every update rule has a closed form."""

import numpy as np
import torch
from torch import nn

from fednas.data.augment import Augmentation
from fednas.data.batches import Batch, Feed
from fednas.data.images import Shard
from fednas.learners.supervised import Visit
from fednas.learners.trainer import ClientTrainer
from fednas.learners.training import Training
from fednas.seeding import CPU
from fednas.tensors import Tensors

FEATURES = 4
RAW = Augmentation(mean=(0.0,), std=(1 / 255,))  # leaves pixel values as they are


class Channel(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(start, dtype=torch.float64))

    def forward(self, images):
        return images.flatten(1).double() @ self.w


def plain_sgd(**changes):
    values = {"rounds": 1, "local_epochs": 1, "batch_size": 64, "lr": 0.05}
    return Training(**values | {"momentum": 0, "weight_decay": 0, "clip": None} | changes)


def on_a_line(learner_class, start, settings, **options):
    class Squares(learner_class):
        def loss(self, output, labels):
            return (output - labels).square().mean() / 2

    return Squares(Channel(start), settings, **options)


class Problem:
    """F(w) = mean (x·w − y)² / 2."""

    def __init__(self, seed, images=10):
        rng = np.random.default_rng(seed)
        self.pixels = rng.integers(3, size=(images, 1, 2, 2), dtype=np.uint8)
        self.x, self.y = self.pixels.reshape(images, -1) * 1.0, rng.integers(5, size=images)
        self.hessian = self.x.T @ self.x / images
        self.batch = Batch(torch.tensor(self.pixels), torch.tensor(self.y))

    def slope(self, w):
        return self.x.T @ (self.x @ w - self.y) / len(self.y)

    def feed(self, batch_size=64):
        shard = Shard(np.arange(len(self.y)), self.y)
        return Feed(self.pixels, shard, RAW, batch_size, CPU, seed=0, client=0)

    def visit(self, shared, personal=None, batch_size=64):
        own = None if personal is None else as_tensors(personal)
        return Visit(1, as_tensors(shared), own, self.feed(batch_size), ClientTrainer(CPU))


def as_tensors(w):
    return Tensors.of({"w": torch.tensor(w)})
