"""What a sum over sites is asked with, and what it gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fednas.federation.channel import Request
from fednas.tensors import Layout, Tensors

PIECE = 2**15  # values widened to float64 at a time, so that the copy stays in the CPU's cache


class Term(NamedTuple):
    """One site's place in a sum.

    Attributes:
        request: Its `read` turns an answer that came in the clear into an `Addend`.
        layout: The tensors that the site may add to. They may be narrower than the sum's.
        check: Raises ValueError for an answer whose JSON cannot be true.
    """

    request: Request
    layout: Layout
    check: Callable[[Any], None] = lambda _: None


@dataclass
class Total:
    """Σ weight × value over sites, and Σ weight, for each element of a layout."""

    layout: Layout
    sums: Tensor  # flat, in float64
    answers: dict[int, Any] = field(default_factory=dict)  # the JSON parts, by site
    # Those whose values are in it. Where nothing could be unmasked, those that were ready.
    sites: list[int] = field(default_factory=list)
    _weight_everywhere: float = 0.0
    _weights_in_places: Tensor | None = None

    @classmethod
    def empty(cls, layout: Layout) -> Self:
        return cls(layout, torch.zeros(sum(layout.sizes), dtype=torch.float64))

    @property
    def weights(self) -> Tensor:
        """0 where nobody's values arrived."""
        if self._weights_in_places is None:
            return torch.tensor(self._weight_everywhere, dtype=torch.float64).expand_as(self.sums)
        return self._weights_in_places + self._weight_everywhere

    @property
    def has_values(self) -> bool:
        return bool(self.weights.any())

    def mean(self, otherwise: Tensor | float = 0.0) -> Tensor:
        """Give each element's weighted mean, or `otherwise` where nobody's values arrived."""
        weights = self.weights
        return torch.where(weights > 0, self.sums / weights, otherwise)

    def sum_of(self, name: str) -> np.ndarray:
        return self.layout.view(self.sums, name).numpy()

    def weight_of(self, name: str) -> float:
        """Give the weight behind a tensor's first element, which every one of its holders has."""
        weight = self._weight_everywhere
        if self._weights_in_places is not None:
            weight += float(self._weights_in_places[self.layout.starts[name]])
        return weight

    def mean_of(self, name: str) -> np.ndarray:
        return self.sum_of(name) / self.weight_of(name)

    def add(self, tensors: Tensors, weights: np.ndarray) -> None:
        """Add one site's values, with a weight for each tensor."""
        if not tensors:
            return
        if tensors.layout == self.layout and np.ptp(weights) == 0:
            for sums, values in zip(self.sums.split(PIECE), tensors.flat.split(PIECE), strict=True):
                sums.add_(values, alpha=weights[0])
        else:
            weighted = tensors.flat * torch.from_numpy(weights.repeat(tensors.layout.sizes))
            regions = self.layout.regions(self.sums, tensors.layout)
            torch._foreach_add_(regions, tensors.layout.views(weighted))
        self.add_weights(tensors.layout, weights)

    def add_weights(self, layout: Layout, weights: np.ndarray) -> None:
        if layout == self.layout and np.ptp(weights) == 0:
            self._weight_everywhere += weights[0]
            return
        if self._weights_in_places is None:
            self._weights_in_places = torch.zeros_like(self.sums)
        torch._foreach_add_(self.layout.regions(self._weights_in_places, layout), weights.tolist())

    def keep_only(self, elements: Tensor) -> None:
        """Forget the weights of all other elements, whose values stayed masked."""
        if not elements.all():
            self._weights_in_places, self._weight_everywhere = self.weights * elements, 0.0
