"""A DARTS genotype, which is a discrete architecture: a normal cell and a reduce cell.

A cell is a graph with input nodes 0 and 1. Each later node has two incoming edges, and each edge
has one operation. `ZERO` is the operation `none`, and `IDENTITY` is `skip_connect`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fednas.errors import FedNASError
from fednas.models.space import (
    CELL_KINDS,
    EDGES_PER_NODE,
    IDENTITY,
    NODES,
    OPERATIONS,
    ZERO,
    is_user_operation,
    rows_into,
)

# The node at which each of a cell's edges ends.
TARGETS = tuple(node for node in NODES for _ in range(EDGES_PER_NODE))


class Edge(NamedTuple):
    """An edge into a node: its operation's name, and the number of the node that it reads."""

    operation: str
    source: int


Cell = tuple[Edge, ...]


@dataclass(frozen=True)
class Genotype:
    """The edges of the normal and of the reduce cell, two for each node in turn.

    Each node's edges are kept sorted by source, so equal networks are equal genotypes.
    """

    normal: Cell
    reduce: Cell

    def __post_init__(self) -> None:
        """Check both cells, and store them with their edges sorted."""
        for kind in CELL_KINDS:
            object.__setattr__(self, kind, _checked_cell(kind, getattr(self, kind)))

    def edges(self, kind: str) -> Iterator[tuple[str, int, int]]:
        """Yield (operation, source, target) for each edge of the "normal" or "reduce" cell."""
        for (operation, source), node in zip(getattr(self, kind), TARGETS, strict=True):
            yield operation, source, node

    def identities(self, kind: str = "normal") -> int:
        """Count the skip connections in that kind of cell."""
        return sum(operation == IDENTITY for operation, _, _ in self.edges(kind))

    @property
    def own_operations(self) -> set[str]:
        """The names of the operations that are a user's code, written `module:function`."""
        return {
            edge.operation
            for edge in self.normal + self.reduce
            if is_user_operation(edge.operation)
        }

    def __str__(self) -> str:
        """Write the genotype in the form that DARTS prints, which other code bases read."""
        parts = (
            f"{kind}={[tuple(edge) for edge in getattr(self, kind)]}, {kind}_concat={list(NODES)}"
            for kind in CELL_KINDS
        )
        return f"Genotype({', '.join(parts)})"


def _checked_cell(kind: str, edges: object) -> Cell:
    """Check a cell that a user may have written, and return its edges sorted by node and source.

    Args:
        kind: "normal" or "reduce", for the messages.
        edges: Should be a list of (operation, source) pairs, two for each node.
    """
    if not isinstance(edges, list | tuple) or len(edges) != len(TARGETS):
        raise FedNASError(
            f"The genotype's {kind} cell must list {len(TARGETS)} (operation, input) pairs, "
            f"{EDGES_PER_NODE} for each node."
        )
    by_place: dict[tuple[int, int], Edge] = {}  # by (target, source)
    for edge, node in zip(edges, TARGETS, strict=True):
        where = f"The genotype's {kind} cell, node {node}"
        if not isinstance(edge, list | tuple) or len(edge) != 2:
            raise FedNASError(f"{where}: write each edge as a pair, such as ('sep_conv_3x3', 0).")
        operation, source = edge
        if operation == ZERO or not (operation in OPERATIONS or is_user_operation(operation)):
            raise FedNASError(
                f"{where}: {operation!r:.40} is not an operation. "
                f"Choose from {', '.join(OPERATIONS[1:])}."
            )
        if type(source) is not int or not 0 <= source < node:
            raise FedNASError(f"{where}: the input must be 0 to {node - 1}, not {source!r:.40}.")
        if (node, source) in by_place:
            raise FedNASError(f"{where}: both edges come from input {source}. Change one of them.")
        by_place[node, source] = Edge(operation, source)
    return tuple(by_place[place] for place in sorted(by_place))


def derive(strengths: np.ndarray, candidates: Sequence[str] = OPERATIONS) -> Genotype:
    """Derive a genotype from a search's result, by DARTS's rule.

    Each edge takes its strongest candidate but `none`, and each node keeps its two strongest edges.

    Args:
        strengths: Cell kinds × edges × candidates, such as the softmax of α.
        candidates: The operations' names, along the last axis.
    """
    strengths = np.where(np.array(candidates) == ZERO, -np.inf, strengths)
    cells = []
    for cell in strengths:
        edges = []
        for node in NODES:
            rows = cell[rows_into(node)]
            sources = np.argsort(-rows.max(axis=1), kind="stable")[:EDGES_PER_NODE]
            edges += [Edge(candidates[rows[source].argmax()], int(source)) for source in sources]
        cells.append(tuple(edges))
    return Genotype(*cells)


def _parse_shorthand(normal: str, reduce: str) -> Genotype:
    """Read a genotype whose two cells are each written like "sep3:1 max:0 …"."""
    short = ("zero", "max", "avg", "id", "sep3", "sep5", "dil3", "dil5")
    names = dict(zip(short, OPERATIONS, strict=True))

    def parse_cell(text: str) -> Cell:
        """Read one cell's `operation:input` pairs, with the operations' short names."""
        pairs = (edge.split(":") for edge in text.split())
        return tuple(Edge(names[operation], int(source)) for operation, source in pairs)

    return Genotype(parse_cell(normal), parse_cell(reduce))


# The cells of He et al. (FedNAS) and of Liu et al. (DARTS), as operation:input.
PUBLISHED = {
    "FedNAS_V1": _parse_shorthand(
        normal="sep3:1 sep3:0  sep3:2 sep5:0  sep3:1 sep5:3  dil5:3 sep3:4",
        reduce="max:0 id:1  max:0 max:2  max:0 dil5:1  max:0 dil5:2",
    ),
    "DARTS_V2": _parse_shorthand(
        normal="sep3:0 sep3:1  sep3:0 sep3:1  sep3:1 id:0  id:0 dil3:2",
        reduce="max:0 max:1  id:2 max:1  max:0 id:2  id:2 max:1",
    ),
}
