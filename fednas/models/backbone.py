"""A backbone: a timm network up to one of its exits, with a linear head.

FedNAS taps a network's last three stages. The "last" exit's features come from the second and the
third tap. The "early" exit's come from the first two, so the rest of the network is cut off.
"""

import inspect
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from fednas.models.spec import NetworkSpec
from fednas.models.timm_models import timm_network

EXITS = ("early", "last")
BODY = "body."  # the prefix of timm's tensor names in a backbone's `state_dict`


class Backbone(nn.Module):
    """A timm network as a feature extractor, followed by a linear head.

    It always stays in evaluation mode, so batch norm keeps its pretrained statistics.
    """

    head_names = ("head",)

    def __init__(
        self, spec: NetworkSpec, genotype: Mapping[str, Any], trains_head: bool = False
    ) -> None:
        """Build the network with random weights, and cut it after its exit.

        Args:
            spec: The images' shape, the number of classes and the kind of norm.
            genotype: Has timm's name for the `architecture`, and the `exit`, one of `EXITS`.
            trains_head: Whether the head gets gradients. Usually it is solved in closed form.
        """
        super().__init__()
        body: Any = timm_network(spec, genotype["architecture"], revision=2)
        self.body = body
        self.taps = _choose_taps(body)[: EXITS.index(genotype["exit"]) + 2]
        self._options: dict[str, bool] = {}  # for timm's `forward_intermediates`
        if self.taps:
            # A transformer's last norm suits all its blocks, and its class token sums them up.
            is_transformer = patch_size(body) > 1
            self._options["norm"] = is_transformer
            accepted = inspect.signature(body.forward_intermediates).parameters
            if "return_prefix_tokens" in accepted and getattr(body, "num_prefix_tokens", None):
                self._options["return_prefix_tokens"] = True
            body.prune_intermediate_layers(
                self.taps, prune_norm=not is_transformer, prune_head=True
            )
        elif genotype["exit"] != EXITS[-1]:
            raise ValueError("timm cannot cut this architecture")
        else:
            body.reset_classifier(0)
        with torch.no_grad():
            blank = torch.zeros(1, spec.in_channels, *spec.image_size)
            width = self.eval().exits(blank)[-1].shape[1]
        self.head = nn.Linear(width, spec.classes).requires_grad_(trains_head)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, whatever `mode` asks for."""
        return super().train(False)

    def exits(self, images: Tensor) -> list[Tensor]:
        """Compute a batch's features at each exit, up to this network's last one.

        An exit joins two taps' mean-pooled maps. A class token, if any, replaces the later mean.

        Returns:
            For each exit, images × features. Every image's mean square is 1.
        """
        if not self.taps:
            return [_normalise_rms(self.body(images))]
        tapped = self.body.forward_intermediates(
            images, indices=self.taps, intermediates_only=True, **self._options
        )
        pairs = [output if isinstance(output, tuple) else (output, None) for output in tapped]
        means = [maps.mean((2, 3)) for maps, _ in pairs]
        summaries = [
            mean if tokens is None else tokens[:, 0]
            for mean, (_, tokens) in zip(means, pairs, strict=True)
        ]
        return [
            torch.cat([_normalise_rms(earlier), _normalise_rms(later)], 1)
            for earlier, later in zip(means[:-1], summaries[1:], strict=True)
        ]

    def forward(self, images: Tensor) -> Tensor:
        """Return the head's logits for a batch of images."""
        return self.head(self.exits(images)[-1])


def _choose_taps(body: Any) -> list[int]:
    """Return the indices of the three stages of the timm network `body` that give features.

    They are its last three stages or, in a transformer, the ends of its last three quarters. The
    list is empty if timm cannot cut the network.
    """
    stages = len(getattr(body, "feature_info", ()))
    if stages < 3 or not hasattr(body, "prune_intermediate_layers"):
        return []
    step = max(1, stages // 4) if patch_size(body) > 1 else 1
    last = stages - 1
    return [last - 2 * step, last - step, last]


def patch_size(body: Any) -> int:
    """Return the side in pixels of a timm network's patches, or 1 if it has none.

    A network has patches if all its blocks work at one resolution, as a vision transformer's do.
    """
    reductions = {stage["reduction"] for stage in getattr(body, "feature_info", ())}
    if len(reductions) != 1:
        return 1
    (reduction,) = reductions
    return max(reduction) if isinstance(reduction, tuple) else reduction


def _normalise_rms(features: Tensor) -> Tensor:
    """Scale each row of `features`, images × width, to a mean square of 1."""
    return features / (features.square().mean(1, keepdim=True) + 1e-20).sqrt()
