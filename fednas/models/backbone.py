"""A timm network up to one of its exits, and a linear head on the last two stages that it keeps."""

import inspect
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from fednas.models.spec import NetworkSpec
from fednas.models.timm_models import timm_network

EXITS = ("early", "last")
BODY = "body."  # before timm's own names


class Backbone(nn.Module):
    """BN keeps the statistics that it came with. The head is solved, and trains only if asked."""

    head_names = ("head",)

    def __init__(
        self, spec: NetworkSpec, genotype: Mapping[str, Any], trains_head: bool = False
    ) -> None:
        super().__init__()
        body: Any = timm_network(spec, genotype["architecture"], revision=2)
        self.body = body
        self.taps, self._options = _taps(body)[: EXITS.index(genotype["exit"]) + 2], {}
        if self.taps:
            # A transformer's last norm suits all its blocks, and its class token sums them up.
            normed = self._options["norm"] = patch_size(body) > 1
            asked = inspect.signature(body.forward_intermediates).parameters
            if "return_prefix_tokens" in asked and getattr(body, "num_prefix_tokens", None):
                self._options["return_prefix_tokens"] = True
            body.prune_intermediate_layers(self.taps, prune_norm=not normed, prune_head=True)
        elif genotype["exit"] != EXITS[-1]:
            raise ValueError("timm cannot cut this architecture")
        else:
            body.reset_classifier(0)
        with torch.no_grad():
            blank = torch.zeros(1, spec.in_channels, *spec.image_size)
            width = self.eval().exits(blank)[-1].shape[1]
        self.head = nn.Linear(width, spec.classes).requires_grad_(trains_head)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def exits(self, images: Tensor) -> list[Tensor]:
        """The features of each exit up to its own. Their mean square is 1 for every image."""
        if not self.taps:
            return [_unit(self.body(images))]
        found = self.body.forward_intermediates(
            images, indices=self.taps, intermediates_only=True, **self._options
        )
        pairs = [each if isinstance(each, tuple) else (each, None) for each in found]
        means = [maps.mean((2, 3)) for maps, _ in pairs]
        ends = [
            means[at] if tokens is None else tokens[:, 0] for at, (_, tokens) in enumerate(pairs)
        ]
        return [torch.cat([_unit(a), _unit(b)], 1) for a, b in zip(means, ends[1:], strict=False)]

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.exits(images)[-1])


def _taps(body: Any) -> list[int]:
    """Its last three stages, or the ends of its last three quarters. None if timm cannot cut it."""
    count = len(getattr(body, "feature_info", ()))
    if count < 3 or not hasattr(body, "prune_intermediate_layers"):
        return []
    step = max(1, count // 4) if patch_size(body) > 1 else 1
    return [count - 1 - back * step for back in (2, 1, 0)]


def patch_size(body: Any) -> int:
    """Of a network whose blocks all work at one resolution. Otherwise 1."""
    reductions = {each["reduction"] for each in getattr(body, "feature_info", ())}
    only = reductions.pop() if len(reductions) == 1 else 1
    return max(only) if isinstance(only, tuple) else only


def _unit(features: Tensor) -> Tensor:
    return features / (features.square().mean(1, keepdim=True) + 1e-20).sqrt()
