"""Extracts images' features, which are the inputs of a network's last linear layer.

A `Feed` gives one client's images in batches. Its `shard` lists those images and their labels.
BN is batch normalisation.
"""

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

Features = tuple[np.ndarray, np.ndarray]  # the features, images × width, and the images' labels


@torch.no_grad()
@without_tf32()
def features(network: nn.Module, feed: Feed) -> Features:
    """Compute the features of all the feed's images, with the network in evaluation mode."""
    with head_inputs(network.eval()) as batch_features:
        for batch in feed.in_order():
            network(batch.images)
    return torch.cat(batch_features).cpu().numpy(), feed.shard.labels


def features_while_measuring(network: nn.Module, feed: Feed) -> Features:
    """Compute the features of all the feed's images, and reset BN's statistics in the same pass.

    BN normalises by each batch's own statistics, as in training, and its running statistics become
    those of these images. The features and their labels may come back in a shuffled order.
    """
    image_count = len(feed.shard)
    batch_size = max(2, math.ceil(image_count / len(feed)))  # batches of about equal size
    order = feed.rng("features").permutation(image_count)  # or a batch might hold only one class
    if image_count % batch_size == 1:
        order = np.append(order, order[0])  # BN needs two images in the last batch
    with head_inputs(network) as batch_features:
        batches = replace(feed, shard=feed.shard[order], batch_size=batch_size).in_order()
        measure_norms(network, batches)
    if not batch_features:  # the network has no BN, so no pass was made
        return features(network, feed)
    labels = feed.shard.labels[order[:image_count]]
    return torch.cat(batch_features)[:image_count].cpu().numpy(), labels


@contextmanager
def head_inputs(network: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that gains the features of each forward pass, as a tensor of images × width."""
    batch_features: list[Tensor] = []
    _, last_layer = last_linear(network)

    def record(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        batch_features.append(inputs[0].flatten(1))  # a convolutional head takes 1×1 maps

    with last_layer.register_forward_pre_hook(record):
        yield batch_features
