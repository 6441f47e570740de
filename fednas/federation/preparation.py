"""Rounds that come before training, and are not scored: they decide what it starts from."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

from fednas.federation.meter import Meter
from fednas.federation.state import MACS, SECONDS, Row, Shelf, Snapshot, State
from fednas.federation.tasks import Execute
from fednas.tensors import Tensors


class Preparation(ABC):
    """A fold like a phase's: a round depends on the state alone, so it resumes exactly."""

    name: str
    rounds: int
    networks: str = ""  # as a stage's, where its result suits those alone

    @property
    @abstractmethod
    def tasks_per_round(self) -> int: ...

    @abstractmethod
    def round(self, state: State, execute: Execute, shelf: Shelf) -> tuple[Tensors, Row]: ...

    def initial_state(self) -> State:
        return State(Snapshot(0, Tensors.of({})))

    def fold(self, state: State, execute: Execute, shelf: Shelf) -> Iterator[State]:
        """Yield the state after each further round."""
        while state.round < self.rounds:
            started, round = time.perf_counter(), state.round + 1
            tensors, own = self.round(state, meter := Meter(execute), shelf)
            seconds = time.perf_counter() - started
            row: Row = {"round": round, "left_out": []} | own
            row |= {"bytes_up": meter.up, "bytes_down": meter.down}
            row |= {SECONDS: seconds, MACS: meter.macs}
            state = replace(
                state,
                latest=Snapshot(round, tensors),
                history=(*state.history, row),
                seconds=state.seconds + seconds,
            )
            yield state
