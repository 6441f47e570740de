"""What a network's last layer takes in, for each of a client's images."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from fednas.data.batches import Feed
from fednas.learners.norms import measure_norms
from fednas.models.heads import last_linear
from fednas.on_device import without_tf32

Features = tuple[np.ndarray, np.ndarray]  # a row for each image, and the labels


@torch.no_grad()
@without_tf32()
def features(network: nn.Module, feed: Feed) -> Features:
    """By the network's running statistics."""
    with head_inputs(network.eval()) as rows:
        for batch in feed.in_order():
            network(batch.images)
    return torch.cat(rows).cpu().numpy(), feed.shard.labels


def features_while_measuring(network: nn.Module, feed: Feed) -> Features:
    """By each batch's statistics, as in training. The same pass measures the running ones."""
    count = len(feed.shard)
    size = max(2, math.ceil(count / len(feed)))  # even batches
    # Mixed, or a batch might hold one class. BN needs two images, so a lone one gets company.
    order = np.resize(feed.rng("features").permutation(count), count + (count % size == 1))
    with head_inputs(network) as rows:
        batches = replace(feed, shard=feed.shard[order], batch_size=size).in_order()
        measure_norms(network, batches)
    if not rows:  # it has no BN
        return features(network, feed)
    return torch.cat(rows)[:count].cpu().numpy(), feed.shard.labels[order[:count]]


@contextmanager
def head_inputs(network: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that gains the features of each forward pass, as images × width."""
    rows: list[Tensor] = []
    _, layer = last_linear(network)  # a convolution takes maps of one pixel
    with layer.register_forward_pre_hook(lambda _, given: rows.append(given[0].flatten(1))):
        yield rows
