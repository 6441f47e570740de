"""All that a stage (one phase of a run) knows between two rounds. A checkpoint holds just this."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fednas.tensors import Tensors

Row = dict[str, Any]  # one round's line of metrics.csv, by column

SCORING_TRAFFIC = ("scoring_bytes_up", "scoring_bytes_down")
# A row also has these keys, which metrics.csv leaves out. That file is equal for equal runs.
SECONDS = "round_seconds"
CPU_SECONDS = "round_cpu_seconds"  # of the run's own process and its workers
MACS = "round_macs"  # the clients' multiply-accumulates, which times.csv has beside the seconds
CANDIDATES = "candidates"  # the networks that a generation of a search has scored
DECIDED = "decided"  # what a stage has measured or chosen for the next one


@dataclass(frozen=True)
class Snapshot:
    """The models after a round.

    Attributes:
        round: The round's number. Round 0 is the start.
        shared: The global tensors.
        personal: By client index, a reference ("ROUND-CHECKSUM") to the personal tensors that the
            client stores itself.
        server: The buffers of the server optimizer, if it has any.
        solved: What the stage has computed for this model, such as closed-form heads.
    """

    round: int
    shared: Tensors
    personal: Mapping[int, str] = field(default_factory=dict)
    server: Tensors | None = None
    solved: Tensors | None = None

    def sha256(self) -> str:
        """Return one checksum of the global, the personal and the solved tensors."""
        digest = hashlib.sha256(self.shared.sha256().encode())
        for client, reference in sorted(self.personal.items()):
            _, _, checksum = reference.partition("-")
            digest.update(f"{client}:{checksum}".encode())
        if self.solved:
            digest.update(self.solved.sha256().encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class Selection:
    """The round that validation prefers so far, with its models and its scores."""

    snapshot: Snapshot
    scores: dict[str, Any]


@dataclass(frozen=True)
class State:
    """A stage's progress.

    Attributes:
        latest: The models after the last round.
        selected: The best round so far, or None before any round is scored.
        history: A row of metrics for each round.
        seconds: The wall time that the stage has taken.
        diverged: Whether the stage gave up, because its clients sent no usable updates.
    """

    latest: Snapshot
    selected: Selection | None = None
    history: tuple[Row, ...] = ()
    seconds: float = 0.0
    diverged: bool = False

    @property
    def round(self) -> int:
        """The number of the last round that has run, or 0."""
        return self.latest.round
