"""Levels: the backends that compute a network's DARTS cells, and the choice between them.

Level 1, `Termwise` or `Wide`, is PyTorch operations, for every device. Level 2, `Fused`, is CPU
kernels. All read their weights from the same modules, so the choice changes nothing but speed,
memory and rounding. The stem is the layers before the first cell.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor

from fednas.models.levels.termwise import Termwise
from fednas.models.levels.wide import Wide
from fednas.models.skeleton import Cell, EdgeTerm


class Level(Protocol):
    """A backend that computes the cells of one forward pass.

    Between `enter` and `leave`, feature maps are in a form of the level's choosing.
    """

    def enter(self, x: Tensor) -> Any:
        """Convert an output of the stem, images × channels × height × width, to this form."""

    def cell(
        self, cell: Cell, older: Any, newer: Any, terms: Sequence[EdgeTerm], weights: Tensor | None
    ) -> Any:
        """Compute one cell's output. Each of its nodes is the weighted sum of its terms.

        Args:
            cell: Holds the layers and the shape.
            older: The output of the cell two before.
            newer: The output of the cell before.
            terms: The summands of its nodes, in the order of those nodes.
            weights: A row for each term's `row`, with one column or one for each image. Or None.
        """

    def leave(self, *outputs: Any) -> Sequence[Tensor]:
        """End the pass, and convert the cells' `outputs` back to ordinary tensors."""


_forced: ContextVar[Callable[[], Level] | None] = ContextVar("level", default=None)
_kernel_threads = ContextVar("kernel threads", default=1)


def portable() -> AbstractContextManager[None]:
    """Use only PyTorch operations in the block, so second derivatives, tracing and export work."""
    return forced(Wide)


@contextmanager
def forced(make_level: Callable[[], Level]) -> Iterator[None]:
    """Compute cells inside the block with the level that `make_level` creates, such as a class."""
    token = _forced.set(make_level)
    try:
        yield
    finally:
        _forced.reset(token)


@contextmanager
def kernel_threads(count: int) -> Iterator[None]:
    """Let the fused kernels use `count` threads in the block, if torch has fewer.

    No result changes.
    """
    token = _kernel_threads.set(count)
    try:
        yield
    finally:
        _kernel_threads.reset(token)


def level_for(x: Tensor, own_operations: bool = False) -> Level:
    """Create the fastest level that can compute this forward pass.

    Args:
        x: The stem's output, whose device, dtype and shape decide.
        own_operations: Whether the network has operations that a user wrote.
    """
    if own_operations:  # which only their own modules can compute
        return Termwise()
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return Wide()
    make_forced_level = _forced.get()
    if make_forced_level:
        return make_forced_level()
    if not x.is_cpu or x.dtype not in (torch.float32, torch.float64) or not len(x):
        return Wide()
    if torch.is_autocast_enabled("cpu"):
        return Wide()
    from fednas.models.levels.fused.level import Fused  # Numba takes a while to import

    return Fused(x, max(torch.get_num_threads(), _kernel_threads.get()))
