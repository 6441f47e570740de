"""Named tensors held in one flat vector, so that sending or averaging them is one call.

`Tensors` is a snapshot of such a vector, and its `Layout` says where each tensor lies in it.
Networks of different widths share weights by name: the narrower network's tensor is the leading
part, along each axis, of the wider one's. That part is called its region.
"""

import hashlib
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fednas.seeding import CPU

LARGE_TENSOR = 2**14  # the mean number of elements above which `Port` copies without staging


def leading(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a view of the tensor's first entries along each axis, cut down to `shape`."""
    if tensor.shape == shape:
        return tensor
    return tensor[tuple(slice(length) for length in shape)]


@dataclass(frozen=True)
class Layout:
    """The names, shapes and dtypes of the tensors in a flat vector, which are sorted by name."""

    names: tuple[str, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = ()
    dtypes: tuple[torch.dtype, ...] = ()

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Return the layout of these named tensors."""
        names = tuple(sorted(tensors))
        shapes = tuple(tuple(tensors[name].shape) for name in names)
        return cls(names, shapes, tuple(tensors[name].dtype for name in names))

    @classmethod
    def of_shapes(cls, shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype) -> Self:
        """Return the layout of tensors with these names and shapes, all of one dtype."""
        names = tuple(sorted(shapes))
        return cls(names, tuple(shapes[name] for name in names), (dtype,) * len(names))

    @cached_property
    def sizes(self) -> list[int]:
        """The number of elements in each tensor."""
        return [math.prod(shape) for shape in self.shapes]

    @cached_property
    def starts(self) -> dict[str, int]:
        """The offset of each tensor's first element in the flat vector, by name."""
        return dict(zip(self.names, accumulate(self.sizes, initial=0), strict=False))

    @cached_property
    def order(self) -> dict[str, int]:
        """The index of each tensor in `names`, `shapes` and `dtypes`, by name."""
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def flat_dtype(self) -> torch.dtype:
        """The flat vector's dtype: float64 if any tensor has it, and otherwise float32."""
        return torch.float64 if torch.float64 in self.dtypes else torch.float32

    @cached_property
    def nbytes(self) -> int:
        """The total size of the tensors in bytes, each in its original dtype."""
        entries = zip(self.sizes, self.dtypes, strict=True)
        return sum(size * dtype.itemsize for size, dtype in entries)

    @cached_property
    def checksum(self) -> str:
        """A short hash of the names and shapes."""
        return hashlib.sha256(repr((self.names, self.shapes)).encode()).hexdigest()[:16]

    @cached_property
    def integer_positions(self) -> Tensor:
        """The indices in the flat vector that belong to integer tensors, such as BN's counters."""
        entries = zip(self.names, self.dtypes, strict=True)
        return self.positions({name for name, dtype in entries if not dtype.is_floating_point})

    def positions(self, names: Container[str]) -> Tensor:
        """Return the indices in the flat vector of all the elements of the named tensors."""
        chosen = np.array([name in names for name in self.names], dtype=bool)
        return torch.from_numpy(np.flatnonzero(chosen.repeat(self.sizes)))

    def part(self, names: Container[str]) -> "Layout":
        """Return the layout of only the named tensors."""
        entries = zip(self.names, self.shapes, self.dtypes, strict=True)
        kept = [(name, shape, dtype) for name, shape, dtype in entries if name in names]
        return Layout(*zip(*kept, strict=True))

    def views(self, flat: Tensor) -> list[Tensor]:
        """Split the vector `flat` into a view for each tensor, in its shape."""
        pieces = flat.split_with_sizes(self.sizes)
        return [piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    def view(self, flat: Tensor, name: str) -> Tensor:
        """Return a view of the named tensor in the vector `flat`, in its shape."""
        index = self.order[name]
        start = self.starts[name]
        return flat[start : start + self.sizes[index]].view(self.shapes[index])

    def regions(self, flat: Tensor, part: "Layout") -> list[Tensor]:
        """Return a view into `flat` for each tensor of the layout `part`.

        Args:
            flat: A vector in this layout.
            part: Some of this layout's tensors, which may be narrower than they are here.
        """
        entries = zip(part.names, part.shapes, strict=True)
        return [leading(self.view(flat, name), shape) for name, shape in entries]

    def first_lacking(self, part: "Layout") -> str | None:
        """Name the first tensor of `part` that is absent or too small here, or return None."""
        for name, shape in zip(part.names, part.shapes, strict=True):
            if name not in self.order:
                return name
            available = self.shapes[self.order[name]]
            if any(needed > length for needed, length in zip(shape, available, strict=False)):
                return name
        return None

    def marked(self, names: Container[str], mark: str) -> "Layout":
        """Return this layout with a space and `mark` appended to each name that is in `names`.

        A space sorts before the characters of names, so the tensors keep their order.
        """
        renamed = tuple(f"{name} {mark}" if name in names else name for name in self.names)
        return Layout(renamed, self.shapes, self.dtypes)


class Tensors(Mapping[str, Tensor]):
    """A snapshot of named tensors on the CPU. Nothing writes to it once it is made.

    Integer buffers share the floating vector, which holds them exactly up to 2²⁴.
    """

    def __init__(self, layout: Layout, flat: Tensor) -> None:
        """Wrap the vector `flat`, which `layout` describes, without copying it."""
        self.layout = layout
        self.flat = flat

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Copy named tensors, such as a `state_dict`, from any device into a snapshot."""
        layout = Layout.of(tensors)
        pieces = [tensors[name].detach().to("cpu", layout.flat_dtype) for name in layout.names]
        if not pieces:
            return cls(layout, torch.empty(0))
        return cls(layout, torch.cat([piece.flatten() for piece in pieces]))

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Copy named NumPy arrays into a snapshot."""
        return cls.of({name: torch.from_numpy(array) for name, array in arrays.items()})

    @classmethod
    def union(cls, parts: Sequence["Tensors"]) -> "Tensors":
        """Merge snapshots into one that has every tensor, as large as any of `parts` has it.

        Where parts overlap, the earliest one's values win. Elements that no part has are zero.
        """
        if all(part.layout == parts[0].layout for part in parts):
            return parts[0]
        blanks: dict[str, Tensor] = {}
        for layout in (part.layout for part in parts):
            for name, shape, dtype in zip(layout.names, layout.shapes, layout.dtypes, strict=True):
                widest = tuple(map(max, shape, blanks[name].shape)) if name in blanks else shape
                blanks[name] = torch.zeros(widest, dtype=dtype)
        whole = cls.of(blanks)
        for part in reversed(parts):
            whole._overwrite(part)
        return whole

    def select(self, layout: Layout) -> "Tensors":
        """Return the tensors that `layout` names, each cut down to its shape there."""
        if layout == self.layout:
            return self
        regions = self.layout.regions(self.flat, layout)
        pieces = [region.flatten() for region in regions]
        return Tensors(layout, torch.cat([self.flat[:0], *pieces]))  # `cat` needs at least one

    def only(self, names: Container[str]) -> "Tensors":
        """Return a snapshot of only the named tensors."""
        return self.select(self.layout.part(names))

    def updated(self, changes: "Tensors") -> "Tensors":
        """Return these tensors with the values of `changes`, which may be fewer or narrower."""
        if changes.layout == self.layout:
            return changes
        if not changes:
            return self
        copy = Tensors(self.layout, self.flat.clone())
        copy._overwrite(changes)
        return copy

    def with_values(self, flat: Tensor) -> "Tensors":
        """Return this layout with a copy of the vector `flat`, rounded in integer tensors."""
        flat = flat.to(self.layout.flat_dtype, copy=True)
        integers = self.layout.integer_positions
        flat[integers] = flat[integers].round()
        return Tensors(self.layout, flat)

    def arrays(self) -> dict[str, np.ndarray]:
        """Return each tensor as an array of its dtype, several times quicker than `dict(self)`."""
        layout = self.layout
        types = {dtype: torch.empty(0, dtype=dtype).numpy().dtype for dtype in set(layout.dtypes)}
        pieces = np.split(self.flat.numpy(), list(layout.starts.values()))[1:]
        entries = zip(layout.names, pieces, layout.shapes, layout.dtypes, strict=True)
        return {
            name: piece.reshape(shape).astype(types[dtype], copy=False)
            for name, piece, shape, dtype in entries
        }

    def is_finite(self) -> bool:
        """Tell whether no element is NaN or infinite."""
        # The sum is quicker, and tells as much unless it overflows.
        return bool(self.flat.sum().isfinite() or np.isfinite(self.flat.numpy()).all())

    def largest(self) -> np.ndarray:
        """Return each tensor's largest absolute value, or 0 for an empty one."""
        sizes = np.array(self.layout.sizes, int)
        starts = sizes.cumsum() - sizes
        largest = np.zeros(len(sizes))
        largest[sizes > 0] = np.maximum.reduceat(self.flat.abs().numpy(), starts[sizes > 0])
        return largest

    def sha256(self) -> str:
        """Return a hash of the names, shapes and values, in hexadecimal."""
        layout = self.layout
        digest = hashlib.sha256(repr((layout.names, layout.shapes)).encode())
        digest.update(self.flat.numpy().data)
        return digest.hexdigest()

    def _overwrite(self, source: "Tensors") -> None:
        """Copy each tensor of `source` into its region, in a snapshot still being made."""
        regions = self.layout.regions(self.flat, source.layout)
        if regions:
            torch._foreach_copy_(regions, source.layout.views(source.flat))

    def __getitem__(self, name: str) -> Tensor:
        """Return the named tensor in its original shape and dtype."""
        layout = self.layout
        return layout.view(self.flat, name).to(layout.dtypes[layout.order[name]])

    def __contains__(self, name: object) -> bool:
        return name in self.layout.order

    def __iter__(self) -> Iterator[str]:
        return iter(self.layout.names)

    def __len__(self) -> int:
        return len(self.layout.names)


class Port:
    """A quick way to copy a fixed set of a network's tensors from and to `Tensors` snapshots."""

    def __init__(self, live: Mapping[str, Tensor]) -> None:
        """Prepare the copies.

        Args:
            live: The network's parameters and buffers themselves, by name, all on one device.
        """
        self.layout = Layout.of(live)
        self._live = [live[name].detach() for name in self.layout.names]
        device = self._live[0].device if live else CPU
        size = sum(self.layout.sizes)
        self._new_vector = partial(torch.empty, size, dtype=self.layout.flat_dtype, device=device)
        # Many small tensors go through one reused vector, as making views costs more than a copy.
        is_direct = device == CPU and size > LARGE_TENSOR * len(live)
        self._staging = None if is_direct else self._new_vector()
        self._staged_pairs = [] if self._staging is None else self._pair_by_dtype(self._staging)

    def load(self, tensors: Tensors) -> None:
        """Copy a snapshot's values into the network's tensors."""
        if tensors.layout != self.layout:
            raise ValueError("these tensors belong to another network")
        if self._staging is None:
            pairs = self._pair_by_dtype(tensors.flat)
        else:
            self._staging.copy_(tensors.flat)
            pairs = self._staged_pairs
        for live, views in pairs:
            torch._foreach_copy_(live, views)

    def dump(self) -> Tensors:
        """Return a snapshot of the network's tensors as they are now."""
        if self._staging is None:
            flat = self._new_vector()
            pairs = self._pair_by_dtype(flat)
        else:
            flat = self._staging
            pairs = self._staged_pairs
        for live, views in pairs:
            torch._foreach_copy_(views, live)
        return Tensors(self.layout, flat.to(CPU, copy=flat is self._staging))

    def _pair_by_dtype(self, flat: Tensor) -> list[tuple[list[Tensor], list[Tensor]]]:
        """For each dtype, list the network's tensors and their views in the vector `flat`.

        Older CUDA builds copy wrong values if one call's targets differ in dtype (PyTorch #173531).
        """
        groups: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for tensor, view in zip(self._live, self.layout.views(flat), strict=True):
            live, views = groups.setdefault(tensor.dtype, ([], []))
            live.append(tensor)
            views.append(view)
        return list(groups.values())
