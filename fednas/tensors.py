"""Named tensors held in one flat vector, so that moving or averaging them is one call."""

import hashlib
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from operator import gt
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fednas.seeding import CPU

LARGE_TENSOR = 2**14  # values, on average


def leading(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A view of its first channels, which are what a narrower network has of it."""
    return tensor if tensor.shape == shape else tensor[tuple(map(slice, shape))]


@dataclass(frozen=True)
class Layout:
    """Where each tensor lies in the flat vector. Names are sorted, whatever the module order."""

    names: tuple[str, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = ()
    dtypes: tuple[torch.dtype, ...] = ()

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        names = tuple(sorted(tensors))
        shapes = tuple(tuple(tensors[name].shape) for name in names)
        return cls(names, shapes, tuple(tensors[name].dtype for name in names))

    @classmethod
    def of_shapes(cls, shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype) -> Self:
        names = tuple(sorted(shapes))
        return cls(names, tuple(shapes[name] for name in names), (dtype,) * len(names))

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @cached_property
    def starts(self) -> dict[str, int]:
        return dict(zip(self.names, accumulate(self.sizes, initial=0), strict=False))

    @cached_property
    def order(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def flat_dtype(self) -> torch.dtype:
        return torch.float64 if torch.float64 in self.dtypes else torch.float32

    @cached_property
    def nbytes(self) -> int:
        return sum(size * kind.itemsize for size, kind in zip(self.sizes, self.dtypes, strict=True))

    @cached_property
    def checksum(self) -> str:
        return hashlib.sha256(repr((self.names, self.shapes)).encode()).hexdigest()[:16]

    @cached_property
    def integer_positions(self) -> Tensor:
        kinds = zip(self.names, self.dtypes, strict=True)
        return self.positions({name for name, kind in kinds if not kind.is_floating_point})

    def positions(self, names: Container[str]) -> Tensor:
        """The indices of those tensors' elements in the flat vector."""
        chosen = np.array([name in names for name in self.names], dtype=bool)
        return torch.from_numpy(np.flatnonzero(chosen.repeat(self.sizes)))

    def part(self, names: Container[str]) -> "Layout":
        entries = zip(self.names, self.shapes, self.dtypes, strict=True)
        return Layout(*zip(*(entry for entry in entries if entry[0] in names), strict=True))

    def views(self, flat: Tensor) -> list[Tensor]:
        pieces = flat.split_with_sizes(self.sizes)
        return [piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    def view(self, flat: Tensor, name: str) -> Tensor:
        index, start = self.order[name], self.starts[name]
        return flat[start : start + self.sizes[index]].view(self.shapes[index])

    def regions(self, flat: Tensor, part: "Layout") -> list[Tensor]:
        """Views of where `part`'s tensors lie in this layout's vector. They may be narrower."""
        entries = zip(part.names, part.shapes, strict=True)
        return [leading(self.view(flat, name), shape) for name, shape in entries]

    def first_lacking(self, part: "Layout") -> str | None:
        """The name of a tensor of `part` that has no region here."""
        for name, shape in zip(part.names, part.shapes, strict=True):
            if name not in self.order or any(map(gt, shape, self.shapes[self.order[name]])):
                return name
        return None

    def marked(self, names: Container[str], mark: str) -> "Layout":
        """With the mark after those names. A space sorts first, so their order stays."""
        renamed = tuple(f"{name} {mark}" if name in names else name for name in self.names)
        return Layout(renamed, self.shapes, self.dtypes)


class Tensors(Mapping[str, Tensor]):
    """A snapshot of named tensors on the CPU. Nothing writes to it once it is made.

    Integer buffers share the floating vector, which holds them exactly up to 2²⁴.
    """

    def __init__(self, layout: Layout, flat: Tensor) -> None:
        self.layout, self.flat = layout, flat

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        layout = Layout.of(tensors)
        pieces = [tensors[name].detach().to("cpu", layout.flat_dtype) for name in layout.names]
        return cls(layout, torch.cat([piece.flatten() for piece in pieces] or [torch.empty(0)]))

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls.of({name: torch.from_numpy(array) for name, array in arrays.items()})

    @classmethod
    def union(cls, parts: Sequence["Tensors"]) -> "Tensors":
        """Each tensor as large as any part has it. Where parts overlap, the first one counts."""
        if all(part.layout == parts[0].layout for part in parts):
            return parts[0]
        blanks: dict[str, Tensor] = {}
        for layout in (part.layout for part in parts):
            for name, shape, kind in zip(layout.names, layout.shapes, layout.dtypes, strict=True):
                widest = tuple(map(max, shape, blanks[name].shape)) if name in blanks else shape
                blanks[name] = torch.zeros(widest, dtype=kind)
        whole = cls.of(blanks)
        for part in reversed(parts):
            whole._overwrite(part)
        return whole

    def select(self, layout: Layout) -> "Tensors":
        """The part of these tensors that `layout` names."""
        if layout == self.layout:
            return self
        regions = self.layout.regions(self.flat, layout)
        return Tensors(layout, torch.cat([self.flat[:0], *(each.flatten() for each in regions)]))

    def only(self, names: Container[str]) -> "Tensors":
        return self.select(self.layout.part(names))

    def updated(self, some: "Tensors") -> "Tensors":
        """These tensors, with new values for some of them."""
        if some.layout == self.layout:
            return some
        if not some:
            return self
        copy = Tensors(self.layout, self.flat.clone())
        copy._overwrite(some)
        return copy

    def with_values(self, flat: Tensor) -> "Tensors":
        """The same names with new values, rounded where a tensor is an integer."""
        flat = flat.to(self.layout.flat_dtype, copy=True)
        integers = self.layout.integer_positions
        flat[integers] = flat[integers].round()
        return Tensors(self.layout, flat)

    def arrays(self) -> dict[str, np.ndarray]:
        """Each tensor as an array of its own type. Several times quicker than `dict(self)`."""
        layout = self.layout
        types = {kind: torch.empty(0, dtype=kind).numpy().dtype for kind in set(layout.dtypes)}
        pieces = np.split(self.flat.numpy(), list(layout.starts.values()))[1:]
        entries = zip(layout.names, pieces, layout.shapes, layout.dtypes, strict=True)
        return {
            name: piece.reshape(shape).astype(types[kind], copy=False)
            for name, piece, shape, kind in entries
        }

    def is_finite(self) -> bool:
        """A sum is quicker, and tells as much unless it overflows."""
        return bool(self.flat.sum().isfinite() or np.isfinite(self.flat.numpy()).all())

    def largest(self) -> np.ndarray:
        """Give each tensor's largest absolute value, or 0 for an empty one."""
        sizes = np.array(self.layout.sizes, int)
        starts, largest = sizes.cumsum() - sizes, np.zeros(len(sizes))
        largest[sizes > 0] = np.maximum.reduceat(self.flat.abs().numpy(), starts[sizes > 0])
        return largest

    def sha256(self) -> str:
        layout = self.layout
        digest = hashlib.sha256(repr((layout.names, layout.shapes)).encode())
        digest.update(self.flat.numpy().data)
        return digest.hexdigest()

    def _overwrite(self, some: "Tensors") -> None:
        if regions := self.layout.regions(self.flat, some.layout):
            torch._foreach_copy_(regions, some.layout.views(some.flat))

    def __getitem__(self, name: str) -> Tensor:
        layout = self.layout
        return layout.view(self.flat, name).to(layout.dtypes[layout.order[name]])

    def __contains__(self, name: object) -> bool:
        return name in self.layout.order

    def __iter__(self) -> Iterator[str]:
        return iter(self.layout.names)

    def __len__(self) -> int:
        return len(self.layout.names)


class Port:
    """Copies a fixed set of a network's live tensors in and out, in a call for each type."""

    def __init__(self, live: Mapping[str, Tensor]) -> None:
        self.layout = Layout.of(live)
        self._live = [live[name].detach() for name in self.layout.names]
        device, size = self._live[0].device if live else CPU, sum(self.layout.sizes)
        self._new = partial(torch.empty, size, dtype=self.layout.flat_dtype, device=device)
        # Many small tensors go through one lasting vector, as their views cost more than a copy.
        is_direct = device == CPU and size > LARGE_TENSOR * len(live)
        self._staging = None if is_direct else self._new()
        self._staged = [] if self._staging is None else self._by_type(self._staging)

    def load(self, tensors: Tensors) -> None:
        if tensors.layout != self.layout:
            raise ValueError("these tensors belong to another network")
        flat = tensors.flat if self._staging is None else self._staging.copy_(tensors.flat)
        for own, views in self._staged or self._by_type(flat):
            torch._foreach_copy_(own, views)

    def dump(self) -> Tensors:
        flat = self._new() if self._staging is None else self._staging
        for own, views in self._staged or self._by_type(flat):
            torch._foreach_copy_(views, own)
        return Tensors(self.layout, flat.to(CPU, copy=flat is self._staging))

    def _by_type(self, flat: Tensor) -> list[tuple[list[Tensor], list[Tensor]]]:
        """Older CUDA builds copy wrong values when the targets differ in type (PyTorch #173531)."""
        groups: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for tensor, view in zip(self._live, self.layout.views(flat), strict=True):
            own, views = groups.setdefault(tensor.dtype, ([], []))
            own.append(tensor)
            views.append(view)
        return list(groups.values())
