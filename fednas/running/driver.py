"""Folds a stage's rounds, and passes each state to the disk, the screen and the logger."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from fednas.errors import Damaged, FedNASError
from fednas.federation.federated import Federated
from fednas.federation.line import Execute, Line, Question
from fednas.federation.stage import FAILURES, Stage, conclude, fold
from fednas.federation.state import State
from fednas.inference.card import client_card
from fednas.planning.plan import Plan
from fednas.running.opening import show_time
from fednas.running.round_bar import RoundBar
from fednas.site.messages import Adopt, Check, Score, Task
from fednas.site.storage import simulated_folder
from fednas.store import ledger
from fednas.store.folder import RunFolder
from fednas.store.tables import MetricsFile, flat_row
from fednas.tracking.logger import Tracker

LONG_ROUND_SECONDS = 60

log = logging.getLogger(__name__)


@dataclass
class Driver:
    plan: Plan
    folder: RunFolder
    execute: Execute
    tracker: Tracker
    check_stop: Callable[[], None]
    time_told: bool
    redone: bool = False  # whether an earlier stage has run rounds in this process

    def run(self, stage: Stage) -> State:
        """From its checkpoints to its end."""
        checkpoints, privacy = self.folder.checkpoints(stage.folder), self.plan.settings.privacy
        replaced = checkpoints.claim(stage.networks, doubt_unmarked=self.redone)
        if ended := checkpoints.load_ended(stage.ended_by):
            self._metrics.update(stage.name, ended.history)
            return ended
        if state := checkpoints.load(partial(self._require_personal, stage)):
            log.info(
                "Continuing the %s after round %d of %d.", stage.name, state.round, stage.rounds
            )
        state = state or stage.initial_state()
        if privacy.private and (replaced or not privacy.repeatable):
            ledger.note(self.folder, redrawn=(stage.folder, state.round))

        bar = RoundBar(stage, state.round)
        with bar.shown():
            for state in fold(stage, state, partial(self._line, bar)):  # noqa: B020
                checkpoints.save(state)
                self.redone = True
                if privacy.private:
                    ledger.note(self.folder)
                if not (stage.owes_scores(state) or stage.ended_by(state)):
                    self._report(stage, state, bar)
            state = conclude(stage, state, self._line(bar))
            checkpoints.save_final(state)
            self._report(stage, state, bar)
        if (reason := stage.ended_by(state)) not in ("rounds", *FAILURES):
            log.info("%s ended the %s phase after round %d.", reason, stage.name, state.round)
        return state

    def adopt(self, stage: Stage, state: State, results: dict[str, Any]) -> None:
        """Each site makes the model that it scored in the selected round its own."""
        if not (isinstance(stage, Federated) and stage.stores and state.selected):
            return
        snapshot, roster, by = state.selected.snapshot, self.plan.roster, f"val_{stage.select}"
        # A longer run forgets the last round's extra score, and may select among the others.
        rows = [row for row in state.history[stage.eval_every - 1 :: stage.eval_every] if by in row]
        spare = max(rows, key=lambda row: row[by])["round"] if rows else None

        def adopting(index: int) -> Question:
            card = client_card(stage.blueprints[index], roster, results, index).stored()
            where = {"site": index, "stage": stage.folder, "round": snapshot.round}
            return Question(Adopt(**where, card=card, spare=spare))

        receipts = self._line().ask(map(adopting, range(len(roster.clients))))
        for client, receipt in zip(roster.clients, list(receipts), strict=True):
            if receipt and not receipt.found:  # it was lost, or the site was absent
                again = stage.scoring_again(client, snapshot, results["clients"][client.index])
                list(self._line().ask([again]))
                list(self._line().ask([adopting(client.index)]))

    @cached_property
    def _metrics(self) -> MetricsFile:
        return MetricsFile(self.folder.path)

    def _line(self, bar: RoundBar | None = None) -> Line:
        def on_answer(task: Task) -> None:
            self.check_stop()
            if bar:
                bar.answered(scoring=isinstance(task, Score))

        return Line(self.execute, self.plan.roster, on_answer)

    def _require_personal(self, stage: Stage, state: State) -> None:
        kept = [state.latest.personal, state.selected.snapshot.personal if state.selected else {}]
        needed = {site: tuple({x[site] for x in kept if site in x}) for site in sorted(kept[0])}
        where = {"stage": stage.folder, "round": state.round}
        checks = (Question(Check(site=x, **where, references=needed[x])) for x in needed)
        for site, receipt in zip(needed, list(self._line().ask(checks)), strict=True):
            if receipt and not receipt.found:
                if self.plan.roster.simulated:
                    raise Damaged(simulated_folder(self.folder.path, site).path / stage.folder)
                # One site's word must not undo everyone's rounds.
                raise FedNASError(
                    f"Site {self.plan.roster.clients[site].id!r} has lost its personal tensors. "
                    "Let it join with the out= that it had, or start over with overwrite=true."
                )

    def _report(self, stage: Stage, state: State, bar: RoundBar) -> None:
        self._metrics.update(stage.name, state.history)
        self.tracker.log_round(stage.name, flat_row(state.history[-1]))
        bar.round_ended(state.history[-1])
        # A first round also warms up, which a long one hardly notices.
        known = bar.done > bar.first + 1 or time.monotonic() - bar.started > LONG_ROUND_SECONDS
        if bar.seconds_left and known and stage.eval_every and not self.time_told:
            detail = f"more in the {stage.name} phase, at this pace"
            show_time(self.plan.settings, bar.seconds_left, detail)
            self.time_told = True
