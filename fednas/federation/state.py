"""All that a stage of a run knows between two rounds, and so all that a checkpoint holds."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fednas.tensors import Tensors

Row = dict[str, Any]  # one round's line of metrics.csv
SECONDS = "round_seconds"  # in a row too, but not in that file, which is equal for equal runs
CPU_SECONDS = "round_cpu_seconds"  # likewise: of the run's own process and its workers
MACS = "round_macs"  # likewise: what the clients computed, which times.csv has beside the seconds
CANDIDATES = "candidates"  # likewise: those that a generation of a search has scored
DECIDED = "decided"  # likewise: what a stage has measured or chosen, to hand it over
SCORING_TRAFFIC = ("scoring_bytes_up", "scoring_bytes_down")


@dataclass(frozen=True)
class Snapshot:
    """The models after a round. Round 0 is the start."""

    round: int
    shared: Tensors
    personal: Mapping[int, str] = field(default_factory=dict)  # client → what its site calls them
    server: Tensors | None = None  # the state of the server's rule
    solved: Tensors | None = None  # what the stage has worked out for this model, such as heads

    def sha256(self) -> str:
        """Of the shared tensors and the personal ones, whose references end in their checksums."""
        digest = hashlib.sha256(self.shared.sha256().encode())
        for client, reference in sorted(self.personal.items()):
            digest.update(f"{client}:{reference.partition('-')[2]}".encode())
        if self.solved:
            digest.update(self.solved.sha256().encode())
        return digest.hexdigest()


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
