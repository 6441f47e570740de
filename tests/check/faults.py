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


def adamw_with(patch, **wrong):
    """AdamW's kernel takes those settings in the place of the ones that it was given."""
    step = torch.optim.AdamW.step

    def faulty(optimizer, *arguments, **keywords):
        for group in optimizer.param_groups:
            if group["params"][0].dtype == torch.float32:
                group.update(wrong)
        return step(optimizer, *arguments, **keywords)

    patch(torch.optim.AdamW, "step", faulty)


def wrong_strided_stem(patch):
    """Only the stem for large images has a convolution of stride 2 on the image itself."""

    def change(conv, y):
        return y + 0.3 * (y - y.detach()) * (conv.in_channels == 3 and conv.stride == (2, 2))

    _after(patch, nn.Conv2d, change)
