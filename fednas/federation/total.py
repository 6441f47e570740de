"""The input and the result of a weighted sum of tensors over sites (see `sums.add_up`).

A `Layout` gives the names and shapes of tensors that lie in one flat vector. A site may send only
some of a sum's tensors, or only their leading channels, so each element has its own total weight.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fednas.federation.channel import Request
from fednas.tensors import Layout, Tensors

CHUNK = 2**15  # values widened to float64 at a time, so that the copy stays in the CPU's cache


class Term(NamedTuple):
    """The request for one site's part of a sum.

    Attributes:
        request: The site's task. Its `read` turns an unmasked answer into an `Addend`.
        layout: The tensors that the site may add to. They may be narrower than the sum's.
        check: Raises ValueError for an answer whose JSON cannot be true.
    """

    request: Request
    layout: Layout
    check: Callable[[Any], None] = lambda _: None


@dataclass
class Total:
    """Σ weight × value over sites, and Σ weight, for each element of a layout.

    Attributes:
        layout: The names and shapes of the summed tensors.
        sums: Σ weight × value, as a flat float64 vector.
        answers: The JSON part of each site's answer, by the site's index.
        sites: The indices of the sites whose values are in the sum. If a masked sum could not be
            unmasked, they are the sites that were ready for it.
    """

    layout: Layout
    sums: Tensor
    answers: dict[int, Any] = field(default_factory=dict)
    sites: list[int] = field(default_factory=list)
    # An element's weight is the sum of these two. The vector is made only once weights differ.
    _common_weight: float = 0.0
    _element_weights: Tensor | None = None

    @classmethod
    def empty(cls, layout: Layout) -> Self:
        """Make a total of those tensors to which no site has added yet."""
        return cls(layout, torch.zeros(sum(layout.sizes), dtype=torch.float64))

    @property
    def weights(self) -> Tensor:
        """Each element's total weight, as a flat vector. It is 0 where no values arrived."""
        if self._element_weights is None:
            return torch.tensor(self._common_weight, dtype=torch.float64).expand_as(self.sums)
        return self._element_weights + self._common_weight

    @property
    def has_values(self) -> bool:
        """Whether any site's values are in the total."""
        return bool(self.weights.any())

    def mean(self, otherwise: Tensor | float = 0.0) -> Tensor:
        """Return each element's weighted mean, or `otherwise` where no values arrived."""
        weights = self.weights
        return torch.where(weights > 0, self.sums / weights, otherwise)

    def sum_of(self, name: str) -> np.ndarray:
        """Return the weighted sum of the tensor with that name, in the tensor's shape."""
        return self.layout.view(self.sums, name).numpy()

    def weight_of(self, name: str) -> float:
        """Return the total weight of the sites that sent the tensor with that name.

        It is read at the tensor's first element, which even the narrowest network has.
        """
        weight = self._common_weight
        if self._element_weights is not None:
            weight += float(self._element_weights[self.layout.starts[name]])
        return weight

    def mean_of(self, name: str) -> np.ndarray:
        """Return the weighted mean of the tensor with that name, in the tensor's shape."""
        return self.sum_of(name) / self.weight_of(name)

    def add(self, tensors: Tensors, weights: np.ndarray) -> None:
        """Add one site's tensors to the total. `weights` has one number for each tensor."""
        if not tensors:
            return
        if tensors.layout == self.layout and np.ptp(weights) == 0:
            for sums, values in zip(self.sums.split(CHUNK), tensors.flat.split(CHUNK), strict=True):
                sums.add_(values, alpha=weights[0])
        else:
            weighted = tensors.flat * torch.from_numpy(weights.repeat(tensors.layout.sizes))
            regions = self.layout.regions(self.sums, tensors.layout)
            torch._foreach_add_(regions, tensors.layout.views(weighted))
        self.add_weights(tensors.layout, weights)

    def add_weights(self, layout: Layout, weights: np.ndarray) -> None:
        """Add one site's weights without its values, which a masked sum gets only as a total.

        Args:
            layout: The tensors that the site has sent.
            weights: One number for each of them.
        """
        if layout == self.layout and np.ptp(weights) == 0:
            self._common_weight += weights[0]
            return
        if self._element_weights is None:
            self._element_weights = torch.zeros_like(self.sums)
        torch._foreach_add_(self.layout.regions(self._element_weights, layout), weights.tolist())

    def keep_only(self, is_kept: Tensor) -> None:
        """Zero the weight of each element for which the flat boolean vector `is_kept` is False.

        Such elements then count as sent by nobody. This is for those that stayed masked.
        """
        if not is_kept.all():
            self._element_weights = torch.where(is_kept, self.weights, 0.0)
            self._common_weight = 0.0
