"""The stages of a run, and the loop that takes one stage through its rounds.

A run is a list of stages, such as a search and then a retraining. Users see them as phases. A
`Stage` says how one round turns a `State` (the models and metrics so far, which a checkpoint holds)
into the next, talking to the sites through a `Channel`. Nothing here knows the learning method.
"""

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
# The results of `Stage.ended_by` that are failures, each with the status that the run then gets.
FAILURES = {"divergence": "diverged", "unanswered": "unanswered"}


@dataclass(frozen=True)
class StageResult:
    """What the stages so far have decided, and the next one starts from.

    Attributes:
        genotypes: Each client's architecture, or None for a fixed network. Until a search has run,
            random ones stand in.
        pretrained: Identifies the pretrained weights, if there are any.
        own_file: The user's own file of those weights.
        weights: Tensors by name, which every network inherits.
        heads: By genotype, the tensors of the head that its network inherits.
        site_starts: By client index, a reference to starting weights that only the client has.
        searched_rounds: The number of rounds that the search has run.
    """

    genotypes: Sequence[Any]
    pretrained: Weights | None = None
    own_file: Path | None = None
    weights: Start = field(default_factory=dict)
    heads: Mapping[Any, Start] = field(default_factory=dict)
    site_starts: Mapping[int, SiteStart] = field(default_factory=dict)
    searched_rounds: int = 0

    def inherited_weights(self, genotype: Any) -> Start:
        """Return the tensors, by name, that the network of that architecture starts from."""
        return {**self.weights, **self.heads.get(genotype, {})}


class Load(NamedTuple):
    """Work that a stage will ask for. Its time is estimated by carrying out one such request."""

    request: Request
    sites: Sequence[Member]  # that will get requests like it
    times: float  # how often each of them will


class Passes(NamedTuple):
    """Work that a stage will ask for. Its time is estimated from counts of forward passes.

    This is for work whose features a site caches, and that so cannot be timed by repeating it.
    """

    blueprint: Blueprint  # describes the network
    images: float  # that go forward through the network
    sent: float = 0.0  # bytes
    operations: float = 0.0  # multiply-adds of linear algebra, beside the passes
    exports: int = 0  # of the network to ONNX
    builds: bool = True  # whether work with `operations` also has to build the network

    def times(self, count: float) -> "Passes":
        """Return the work of `count` repetitions. Building and exporting are not repeated."""
        return self._replace(
            images=count * self.images, sent=count * self.sent, operations=count * self.operations
        )


@dataclass(kw_only=True)
class Stage(ABC):
    """One phase of a run. A round depends on the state alone, so every stage resumes exactly.

    Attributes:
        name: The phase's name in logs and results.
        rounds: The most rounds that it runs.
        previous: What the earlier stages have decided.
        tasks_per_round: How many sites work in a round, for the progress bar and the estimate.
        summary: What it works on, in a few words.
        is_search: Whether it is a search, which chooses architectures by the sites' images.
        narrows: Whether the later stages' time can be estimated only once it has run.
        folder: The name of its checkpoints' folder. The default is `name`.
        networks: A checksum of its architectures, so that no others continue from its checkpoints.
        rounds_key: The setting that a user raises to give a stored run more of these rounds.
        stretched: The settings of the schedules that depend on that number of rounds.
        eval_every: The number of rounds between two scorings. 0 means never.
        select: The validation measure that selects the best round, or "last".
        patience: It stops early after this many scorings without a gain in `watched`.
        watched: The score that `patience` looks at.
        max_seconds: It stops once its rounds have taken this long.
    """

    score_columns: ClassVar[tuple[str, ...]] = HEADLINE_SCORES  # the scores that metrics.csv gets

    name: str
    rounds: int
    previous: StageResult
    tasks_per_round: int
    summary: str = ""
    is_search: bool = False
    narrows: bool = False
    folder: str = ""
    networks: str = ""
    rounds_key: str | None = None
    round_schedules: Sequence[str] = ()
    eval_every: int = 0
    select: Criterion = "last"
    patience: int | None = None
    watched: str = "val_accuracy"
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        """Name the checkpoints' folder after the stage, unless it was given a name."""
        self.folder = self.folder or self.name

    @abstractmethod
    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        """Run the round that follows `state`, asking the sites through `channel`.

        Returns:
            The models after the round, and its columns of metrics.csv. These must include
            "clients", the number that took part.
        """

    @abstractmethod
    def hand_over(self, state: State) -> StageResult:
        """Return what the next stage starts from, given this stage's final state."""

    def loads(self) -> Iterator[Load | Passes]:
        """List the work that the stage will ask for, so that a run can estimate its time."""
        return iter(())

    def initial_state(self) -> State:
        """Return the state before the first round. By default it has no tensors."""
        return State(Snapshot(0, Tensors.of({})))

    def scores(self, state: State, channel: Channel) -> dict[str, Any] | None:
        """Have the sites score the latest model, and return the pooled scores by name, or None."""
        return None

    def concluded(self, state: State, channel: Channel) -> State:
        """Return the final state. A subclass does here what follows the last round's scoring."""
        return state

    def is_stuck(self, history: Sequence[Row]) -> bool:
        """Tell from the rounds' metrics so far whether the stage should give up as diverged."""
        return False

    def findings(self, state: State) -> dict[str, Any]:
        """Return the fields that this stage adds to results.json, given its final state."""
        return {}

    def warnings(self, state: State) -> Iterator[str]:
        """List the warnings that this stage adds to results.json, given its final state."""
        return iter(())

    def ended_by(self, state: State) -> str | None:
        """Return the reason why no round follows this state, or None if the stage goes on."""
        if state.diverged:
            return "divergence"
        if state.round >= self.rounds:
            return "rounds"
        if self.patience:
            # This skips the last round's extra scoring, which a longer run would not have had.
            rows = state.history[self.eval_every - 1 :: self.eval_every]
            scores = coverage.comparable_series(rows, self.watched)
            if scores:
                scorings_since_best = len(scores) - 1 - scores.index(max(scores))
                if scorings_since_best >= self.patience:
                    return "patience"
        seconds = (row.get(SECONDS, 0) for row in state.history)
        if self.max_seconds and sum(seconds) >= self.max_seconds:
            return "max_seconds"
        return None

    def owes_scores(self, state: State) -> bool:
        """Tell whether the latest round is due to be scored, and has not been yet."""
        if not self.eval_every or state.round == 0 or state.diverged:
            return False
        return state.round % self.eval_every == 0 and not _is_scored(state)


def run_rounds(stage: Stage, state: State, connect: Callable[[], Channel]) -> Iterator[State]:
    """Run a stage to its end. Yield the state after each round, and again after each scoring.

    The caller can so store a round before any site sees its result. A run that is killed then
    never draws that round's privacy noise twice.

    Args:
        stage: The stage to run.
        state: Its initial state, or one from a checkpoint.
        connect: Makes a new channel to the sites, so that each step's traffic is counted apart.
    """
    while stage.owes_scores(state) or not stage.ended_by(state):
        started, cpu_started = time.perf_counter(), cpu_seconds()
        if stage.owes_scores(state):
            state = _score_latest(stage, state, connect())
        else:
            state = _run_round(stage, state, connect())
        state = _add_cpu_time(state, cpu_started)
        seconds = time.perf_counter() - started
        state = _update_last_row(state, {SECONDS: state.history[-1].get(SECONDS, 0) + seconds})
        state = replace(state, seconds=state.seconds + seconds)
        yield state


def conclude(stage: Stage, state: State, channel: Channel) -> State:
    """Finish a stage that has ended in `state`: score its last round, and return the final state.

    This is not part of `run_rounds`, so that a run which is later extended forgets this scoring.
    """
    if not stage.eval_every or stage.ended_by(state) in FAILURES:
        return state
    started, cpu_started = time.perf_counter(), cpu_seconds()
    if not _is_scored(state):
        if not state.history:  # the stage has no rounds, and its scores need a row
            row: Row = {"round": 0, "clients": 0, "left_out": [], "bytes_up": 0, "bytes_down": 0}
            state = replace(state, history=(row | {MACS: 0, CPU_SECONDS: 0.0},))
        state = _score_latest(stage, state, channel)
    state = _add_cpu_time(stage.concluded(state, channel.renewed()), cpu_started)
    return replace(state, seconds=state.seconds + time.perf_counter() - started)


def _run_round(stage: Stage, state: State, channel: Channel) -> State:
    """Run the stage's next round, and return the state with its models and its row of metrics."""
    latest, stage_columns = stage.round(state, channel)
    row = {
        "round": latest.round,
        "clients": stage_columns["clients"],
        "left_out": channel.left_out,
        **stage_columns,
        "bytes_up": channel.up,
        "bytes_down": channel.down,
        MACS: channel.macs,
        CPU_SECONDS: 0.0,
    }
    if channel.absent:
        row["absent"] = channel.absent
    history = (*state.history, row)
    return replace(state, latest=latest, history=history, diverged=stage.is_stuck(history))


def _score_latest(stage: Stage, state: State, channel: Channel) -> State:
    """Score the latest round, add the scores to its row, and select it if it is the best so far."""
    scores = stage.scores(state, channel) or {}
    columns = coverage.columns(scores, stage.score_columns)
    columns |= dict(zip(SCORING_TRAFFIC, (channel.up, channel.down), strict=True))
    row = state.history[-1]
    if MACS in row:
        columns[MACS] = row[MACS] + channel.macs
    # The scores know best who is missing: a site that fails in a later step of the masked sum has
    # sent its figures by then.
    unscored = scores.get(coverage.UNSCORED) if scores else channel.absent + channel.left_out
    if unscored:
        columns[coverage.UNSCORED] = unscored
    best = state.selected
    measure = f"val_{stage.select}"
    if scores and (best is None or coverage.is_preferred(scores, best.scores, measure)):
        best = Selection(state.latest, scores)
    return replace(_update_last_row(state, columns), selected=best)


def _is_scored(state: State) -> bool:
    """Tell whether the latest round's row shows that the round has been scored."""
    if not state.history:
        return False
    return any(column in state.history[-1] for column in ("val_accuracy", *SCORING_TRAFFIC))


def _add_cpu_time(state: State, cpu_started: float) -> State:
    """Add to the latest round's row the CPU time since `cpu_seconds()` returned `cpu_started`."""
    row = state.history[-1]
    if CPU_SECONDS not in row:  # an earlier release ran this round, and did not measure it
        return state
    return _update_last_row(state, {CPU_SECONDS: row[CPU_SECONDS] + cpu_seconds() - cpu_started})


def _update_last_row(state: State, columns: Row) -> State:
    """Return the state with `columns` set in the latest round's row of metrics."""
    return replace(state, history=(*state.history[:-1], state.history[-1] | columns))
