"""A run is a list of stages, and a stage is a fold over rounds. Nothing here knows the method."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from fednas.federation import coverage
from fednas.federation.channel import Channel, Request
from fednas.federation.cpu_time import cpu_seconds
from fednas.federation.roster import Member
from fednas.federation.state import (
    CPU_SECONDS,
    MACS,
    SCORING_TRAFFIC,
    SECONDS,
    Row,
    Selection,
    Snapshot,
    State,
)
from fednas.site.blueprint import Blueprint, Start, Weights
from fednas.site.messages import Criterion, SiteStart
from fednas.tensors import Tensors

HEADLINE_SCORES = (
    "val_accuracy",
    "val_balanced_accuracy",
    "test_accuracy",
    "test_balanced_accuracy",
    "unseen_test_accuracy",
)
FAILURES = {"divergence": "diverged", "unanswered": "unanswered"}  # an end, and the run's status


@dataclass(frozen=True)
class StageResult:
    """What the stages so far have decided. Before a search, random genotypes stand in."""

    genotypes: Sequence[Any]  # by client; None for a network that has none
    pretrained: Weights | None = None
    own_file: Path | None = None  # of pretrained weights
    weights: Start = field(default_factory=dict)  # that every network inherits
    heads: Mapping[Any, Start] = field(default_factory=dict)  # by genotype
    site_starts: Mapping[int, SiteStart] = field(default_factory=dict)  # by client
    searched_rounds: int = 0

    def start_of(self, genotype: Any) -> Start:
        return {**self.weights, **self.heads.get(genotype, {})}


class Load(NamedTuple):
    """Work that a stage will ask for, by which its time is estimated."""

    request: Request
    sites: Sequence[Member]
    times: float  # that each of them is asked


class Passes(NamedTuple):
    """Work whose features a site keeps, and that so cannot be timed by doing it twice."""

    blueprint: Blueprint
    images: float  # that go forward through its network
    sent: float = 0.0  # bytes
    operations: float = 0.0  # multiply-adds of linear algebra beside those passes
    exports: int = 0  # of the network to ONNX
    builds: bool = True  # whether work with `operations` also has to build the network

    def times(self, count: float) -> "Passes":
        amounts = count * self.images, count * self.sent, count * self.operations
        return Passes(self.blueprint, *amounts, self.exports, self.builds)


@dataclass(kw_only=True)
class Stage(ABC):
    """A round depends on the state alone, so every stage resumes exactly."""

    score_columns: ClassVar[tuple[str, ...]] = HEADLINE_SCORES  # that metrics.csv gets

    name: str
    rounds: int
    previous: StageResult
    tasks_per_round: int
    summary: str = ""  # what it works on, in a few words
    chooses: bool = False  # whether the images decide the genotypes in it
    narrows: bool = False  # whether the later stages' time is known only after it
    folder: str = ""  # of its checkpoints; by default its name
    networks: str = ""  # a checksum, so that no other networks continue from those checkpoints
    rounds_key: str | None = None  # the setting by which a stored run gets more of its rounds
    stretched: Sequence[str] = ()  # the schedules that then change
    eval_every: int = 0  # never
    select: Criterion = "last"
    patience: int | None = None  # scores without a gain in `watched`
    watched: str = "val_accuracy"
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        self.folder = self.folder or self.name

    @abstractmethod
    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]: ...

    @abstractmethod
    def hand_over(self, state: State) -> StageResult:
        """What the next stage starts from."""

    def loads(self) -> Iterator[Load | Passes]:
        """List the work that it will ask for, so that a run can forecast its time."""
        return iter(())

    def initial_state(self) -> State:
        return State(Snapshot(0, Tensors.of({})))

    def scores(self, state: State, channel: Channel) -> dict[str, Any] | None:
        return None

    def concluded(self, state: State, channel: Channel) -> State:
        """After the last round's scores."""
        return state

    def is_stuck(self, history: Sequence[Row]) -> bool:
        return False

    def findings(self, state: State) -> dict[str, Any]:
        """Its fields of results.json."""
        return {}

    def warnings(self, state: State) -> Iterator[str]:
        return iter(())

    def ended_by(self, state: State) -> str | None:
        """Why no round follows this state, if none does."""
        if state.diverged:
            return "divergence"
        if state.round >= self.rounds:
            return "rounds"
        if self.patience:
            # Without a last round's extra score, which a longer run would not have taken.
            rows = state.history[self.eval_every - 1 :: self.eval_every]
            scores = coverage.comparable_series(rows, self.watched)
            if scores and len(scores) - 1 - scores.index(max(scores)) >= self.patience:
                return "patience"
        seconds = (row.get(SECONDS, 0) for row in state.history)
        return "max_seconds" if self.max_seconds and sum(seconds) >= self.max_seconds else None

    def owes_scores(self, state: State) -> bool:
        due = self.eval_every and state.round and state.round % self.eval_every == 0
        return bool(due) and not (state.diverged or _is_scored(state))


def fold(stage: Stage, state: State, connect: Callable[[], Channel]) -> Iterator[State]:
    """Yield the state after each round, and again after its scoring.

    So a round is stored before any site sees its result, and a kill never draws its noise twice.
    """
    while (owes := stage.owes_scores(state)) or not stage.ended_by(state):
        started, cpu_started = time.perf_counter(), cpu_seconds()
        state = (_scored if owes else _advanced)(stage, state, connect())
        state = _with_cpu_time(state, cpu_started)
        seconds = time.perf_counter() - started
        state = _noted(state, {SECONDS: state.history[-1].get(SECONDS, 0) + seconds})
        yield (state := replace(state, seconds=state.seconds + seconds))


def conclude(stage: Stage, state: State, channel: Channel) -> State:
    """Score the last round too. Kept out of the fold, so a run that is extended forgets it."""
    if not stage.eval_every or stage.ended_by(state) in FAILURES:
        return state
    started, cpu_started = time.perf_counter(), cpu_seconds()
    untrained = {"round": 0, "clients": 0, "left_out": [], "bytes_up": 0, "bytes_down": 0}
    untrained |= {MACS: 0, CPU_SECONDS: 0.0}
    if not _is_scored(state):
        state = _scored(stage, replace(state, history=state.history or (untrained,)), channel)
    state = _with_cpu_time(stage.concluded(state, channel.renewed()), cpu_started)
    return replace(state, seconds=state.seconds + time.perf_counter() - started)


def _advanced(stage: Stage, state: State, channel: Channel) -> State:
    latest, own = stage.round(state, channel)
    row = {"round": latest.round, "clients": own["clients"], "left_out": channel.left_out} | own
    row |= {
        "bytes_up": channel.up,
        "bytes_down": channel.down,
        MACS: channel.macs,
        CPU_SECONDS: 0.0,
    }
    history = (*state.history, row | ({"absent": channel.absent} if channel.absent else {}))
    return replace(state, latest=latest, history=history, diverged=stage.is_stuck(history))


def _scored(stage: Stage, state: State, channel: Channel) -> State:
    scores, row = stage.scores(state, channel) or {}, state.history[-1]
    columns = coverage.columns(scores, stage.score_columns)
    columns |= dict(zip(SCORING_TRAFFIC, (channel.up, channel.down), strict=True))
    if MACS in row:
        columns[MACS] = row[MACS] + channel.macs
    # A site that fails in a later step of the masked sum has told its figures by then.
    unscored = scores.get(coverage.UNSCORED) if scores else channel.absent + channel.left_out
    if unscored:
        columns[coverage.UNSCORED] = unscored
    best, measure = state.selected, f"val_{stage.select}"
    if scores and (best is None or coverage.is_preferred(scores, best.scores, measure)):
        best = Selection(state.latest, scores)
    return replace(_noted(state, columns), selected=best)


def _is_scored(state: State) -> bool:
    return any(row.keys() & {"val_accuracy", *SCORING_TRAFFIC} for row in state.history[-1:])


def _with_cpu_time(state: State, started: float) -> State:
    row = state.history[-1]
    if CPU_SECONDS not in row:  # an earlier release ran this round, and did not measure it
        return state
    return _noted(state, {CPU_SECONDS: row[CPU_SECONDS] + cpu_seconds() - started})


def _noted(state: State, columns: Row) -> State:
    return replace(state, history=(*state.history[:-1], state.history[-1] | columns))
