"""Faults that a device might have. Each leaves float64, and so the check's reference, as it is."""

import torch
from torch import nn


def _after(patch, layer, change):
    forward = layer.forward

    def faulty(module, x):
        y = forward(module, x)
        return change(module, y) if y.dtype == torch.float32 else y

    patch(layer, "forward", faulty)


def wrong_gradient(patch):
    """The right outputs, and in the stem a gradient that is 30% too large."""
    _after(patch, nn.Conv2d, lambda conv, y: y + 0.3 * (y - y.detach()) * (conv.in_channels == 3))


def wrong_scores(patch):
    _after(patch, nn.Linear, lambda layer, y: y if layer.training else y * 1.05)


def wrong_statistics(patch):
    def change(norm, y):
        norm.running_var.data.mul_(1.05 if norm.training else 1)
        return y

    _after(patch, nn.BatchNorm2d, change)


def not_a_number(patch):
    _after(patch, nn.Linear, lambda layer, y: y * torch.nan)
