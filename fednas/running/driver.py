"""Folds a stage's rounds, and passes each state to the disk, the screen and the logger."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

from fednas.config.settings import Settings
from fednas.federation.loop import conclude, federate
from fednas.federation.preparation import Preparation
from fednas.federation.state import State
from fednas.federation.tasks import Execute, Score, Task
from fednas.planning.plan import Stage
from fednas.running import ledger
from fednas.running.opening import show_time
from fednas.running.round_bar import RoundBar
from fednas.store.checkpoint import Checkpoints
from fednas.store.folder import RunFolder
from fednas.store.results import MetricsFile, flat_row
from fednas.tracking.logger import Tracker

LONG_ROUND_SECONDS = 60

log = logging.getLogger(__name__)


@dataclass
class Driver:
    settings: Settings
    folder: RunFolder
    execute: Execute
    tracker: Tracker
    check_stop: Callable[[], None]
    metrics: MetricsFile
    time_told: bool
    prepared: dict[str, State] = field(default_factory=dict)
    trained: bool = False  # whether an earlier stage has run rounds in this process

    def prepare(self, preparation: Preparation) -> State:
        name, rounds = preparation.name, preparation.rounds
        checkpoints = self._claimed(name, preparation.networks)
        if (state := checkpoints.load_ended(rounds)) is None:
            state = checkpoints.load() or preparation.initial_state()
            bar = RoundBar(name, state.round, rounds, preparation.tasks_per_round, is_scored=False)
            with bar.shown():
                for state in preparation.fold(state, self._watched(bar), checkpoints):  # noqa: B020
                    checkpoints.save(state)
                    self._report(name, state, bar)
            checkpoints.save_final(state)
        self.metrics.update(name, state.history)
        self.prepared[name] = state
        return state

    def train(self, stage: Stage) -> State:
        phase, checkpoints = stage.phase, self._claimed(stage.checkpoint_name, stage.networks)
        ends_early = partial(phase.early_end.reason, eval_every=phase.eval_every)
        if ended := checkpoints.load_ended(phase.rounds, ends_early):
            self.metrics.update(phase.name, ended.history)
            return ended
        state = self._starting_state(stage, checkpoints)
        bar = RoundBar(phase.name, state.round, phase.rounds, phase.server.clients_per_round)
        execute = self._watched(bar)
        with bar.shown():
            for state in federate(state, phase, execute, checkpoints):  # noqa: B020
                checkpoints.save(state)
                self.trained = True
                if self.settings.privacy.private:
                    ledger.note(self.folder)
                if not phase.ended_by(state):
                    self._report(phase.name, state, bar)
            state = conclude(state, phase, execute, checkpoints)
            checkpoints.save_final(state)
            self._report(phase.name, state, bar)
        if (reason := phase.ended_by(state)) not in ("rounds", "divergence"):
            log.info("%s ended the %s phase after round %d.", reason, phase.name, state.round)
        return state

    def _claimed(self, name: str, networks: str) -> Checkpoints:
        checkpoints = self.folder.checkpoints(name)
        if (
            checkpoints.claim(networks, doubt_unmarked=self.trained)
            and self.settings.privacy.private
        ):
            ledger.note(self.folder, replaced=name)
        return checkpoints

    def _watched(self, bar: RoundBar) -> Execute:
        def execute(tasks: Iterable[Task]) -> Iterator[Any]:
            tasks = iter(tasks)
            first = list(islice(tasks, 1))
            scoring = any(isinstance(task, Score) for task in first)
            for answer in bar.counting(self.execute(chain(first, tasks)), scoring):
                self.check_stop()
                yield answer

        return execute

    def _starting_state(self, stage: Stage, checkpoints: Checkpoints) -> State:
        phase, state = stage.phase, checkpoints.load()
        if state is None:
            return phase.initial_state()
        log.info("Continuing the %s after round %d of %d.", phase.name, state.round, phase.rounds)
        return state

    def _report(self, phase: str, state: State, bar: RoundBar) -> None:
        row = state.history[-1]
        if row["left_out"]:
            clients = ", ".join(map(repr, row["left_out"]))
            log.warning("Round %d left out non-finite updates from: %s.", state.round, clients)
        self.metrics.update(phase, state.history)
        self.tracker.log_round(phase, flat_row(row))
        bar.round_ended(row)
        # A first round also warms up, which a long one hardly notices.
        known = bar.done > bar.first + 1 or time.monotonic() - bar.started > LONG_ROUND_SECONDS
        if bar.seconds_left and known and bar.is_scored and not self.time_told:
            show_time(self.settings, bar.seconds_left, f"more in the {phase} phase, at this pace")
            self.time_told = True
