"""The two ways to compute a network's cells, and the choice between them.

Level 1 is PyTorch operations, for every device. Level 2 is fused CPU kernels. Both read their
weights from the same modules, so the choice changes nothing but speed, memory and rounding.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor

from fednas.models.levels.termwise import Termwise
from fednas.models.levels.wide import Wide
from fednas.models.skeleton import Cell, Term


class Level(Protocol):
    """One forward pass. Between `enter` and `leave`, feature maps are in the level's own form."""

    def enter(self, x: Tensor) -> Any: ...

    def cell(
        self, cell: Cell, older: Any, newer: Any, terms: Sequence[Term], weights: Tensor | None
    ) -> Any:
        """Each node is the sum of its terms, which come in the order of their nodes.

        `weights` has the rows that the terms name, and one column or a column for each image.
        """

    def leave(self, *outputs: Any) -> Sequence[Tensor]: ...


_forced: ContextVar[Callable[[], Level] | None] = ContextVar("level", default=None)
_kernel_threads = ContextVar("kernel threads", default=1)


def portable() -> AbstractContextManager[None]:
    """Inside, only PyTorch operations run, so second derivatives, tracing and export work."""
    return forced(Wide)


@contextmanager
def forced(level: Callable[[], Level]) -> Iterator[None]:
    token = _forced.set(level)
    try:
        yield
    finally:
        _forced.reset(token)


@contextmanager
def kernel_threads(count: int) -> Iterator[None]:
    """Inside, level 2 takes that many threads, if torch has fewer. No result changes."""
    token = _kernel_threads.set(count)
    try:
        yield
    finally:
        _kernel_threads.reset(token)


def level_for(x: Tensor, own_operations: bool = False) -> Level:
    """The fastest level that can take the stem's output."""
    if own_operations:  # which only their own modules can compute
        return Termwise()
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return Wide()
    if level := _forced.get():
        return level()
    if not x.is_cpu or x.dtype not in (torch.float32, torch.float64) or not len(x):
        return Wide()
    if torch.is_autocast_enabled("cpu"):
        return Wide()
    from fednas.models.levels.fused.level import Fused  # Numba takes a while to import

    return Fused(x, max(torch.get_num_threads(), _kernel_threads.get()))
