"""All that a phase of a run knows between two rounds, and so all that a checkpoint holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from fednas.tensors import Tensors

Row = dict[str, Any]  # one round's line of metrics.csv
SECONDS = "round_seconds"  # in a row too, but not in that file, which is equal for equal runs
MACS = "round_macs"  # likewise: what the clients computed, which times.csv has beside the seconds
CANDIDATES = "candidates"  # likewise: those that a generation of a search has scored


class Shelf(Protocol):
    """Keeps personal tensors out of memory. What it stores never changes."""

    def put(self, client: int, round: int, tensors: Tensors) -> str: ...

    def get(self, reference: str) -> Tensors: ...


@dataclass(frozen=True)
class Snapshot:
    """The models after a round. Round 0 is the start."""

    round: int
    shared: Tensors
    personal: Mapping[int, str] = field(default_factory=dict)  # client → reference on the shelf
    server: Tensors | None = None  # the state of the server's rule


@dataclass(frozen=True)
class Selection:
    """The scored round that validation prefers."""

    snapshot: Snapshot
    scores: dict[str, Any]


@dataclass(frozen=True)
class State:
    latest: Snapshot
    selected: Selection | None = None
    history: tuple[Row, ...] = ()
    seconds: float = 0.0
    diverged: bool = False

    @property
    def round(self) -> int:
        return self.latest.round
