"""Where a cell's boxes go: a layered graph drawing, after Sugiyama, Tagawa and Toda (1981).

Nodes and operations take turns in columns. A line that passes a column has a place of its own
there, so it never runs through a box.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from statistics import fmean
from typing import Literal, NamedTuple

from scipy.optimize import isotonic_regression

from fednas.models.space import INPUTS, NODES

SWEEPS = 12
ROOM = {"node": 1.0, "operation": 1.0, "output": 1.0, "line": 0.45}  # the height that each takes


class Place(NamedTuple):
    column: int
    kind: Literal["node", "operation", "line", "output"]
    number: int  # of the edge for an operation, and otherwise of the node


Link = tuple[Place, Place]


@dataclass(frozen=True)
class Layout:
    heights: dict[Place, float]
    links: list[Link]  # each from one column to the next


def lay_out(edges: Sequence[tuple[str, int, int]]) -> Layout:
    links = _links(edges)
    places = sorted({place for link in links for place in link})
    columns = [[p for p in places if p.column == at] for at in range(places[-1].column + 1)]
    before = {place: [a for a, b in links if b == place] for place in places}
    after = {place: [b for a, b in links if a == place] for place in places}
    both = {place: before[place] + after[place] for place in places}
    heights = {place: float(at) for column in columns for at, place in enumerate(column)}
    tried = []
    for _ in range(SWEEPS):
        for order, neighbours in (
            (columns[::-1], after),
            (columns, before),
            *[(columns, both)] * 3,
        ):
            for column in order:
                wishes = {p: fmean(heights[n] for n in neighbours[p] or [p]) for p in column}
                heights |= _spaced(wishes)
            tried.append(Layout(dict(heights), links))
    return min(tried, key=_untidiness)


def _links(edges: Sequence[tuple[str, int, int]]) -> list[Link]:
    column = dict.fromkeys(range(INPUTS), 0)
    for node in NODES:
        column[node] = 2 + max(column[source] for _, source, to in edges if to == node)
    links: set[Link] = set()

    def connect(node: int, end: Place) -> None:
        passes = (Place(at, "line", node) for at in range(column[node] + 1, end.column))
        path = [Place(column[node], "node", node), *passes, end]
        links.update(pairwise(path))

    for number, (_, source, node) in enumerate(edges):
        operation = Place(column[node] - 1, "operation", number)
        connect(source, operation)
        links.add((operation, Place(column[node], "node", node)))
    for node in NODES:
        connect(node, Place(max(column.values()) + 1, "output", 0))
    return sorted(links)


def _spaced(wishes: dict[Place, float]) -> dict[Place, float]:
    """The heights nearest to the wishes that give each its room."""
    order = sorted(wishes, key=wishes.__getitem__)
    offsets, top = [], 0.0
    for place in order:
        offsets.append(top + ROOM[place.kind] / 2)
        top += ROOM[place.kind]
    wanted = [wishes[place] - offset for place, offset in zip(order, offsets, strict=True)]
    bases = isotonic_regression(wanted).x.tolist()
    return {place: base + offset for place, base, offset in zip(order, bases, offsets, strict=True)}


def _untidiness(layout: Layout) -> float:
    spans = [(a.column, layout.heights[a], layout.heights[b]) for a, b in layout.links]
    crossings = sum(
        one[0] == other[0] and (one[1] - other[1]) * (one[2] - other[2]) < 0
        for one, other in combinations(spans, 2)
    )
    return 25 * crossings + sum((start - end) ** 2 for _, start, end in spans)
