"""Folds a stage's rounds, and passes each state to the disk, the screen and the logger."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from fednas.errors import Damaged, FedNASError
from fednas.federation.channel import Channel, Execute, Request
from fednas.federation.federated import Federated
from fednas.federation.roster import Member
from fednas.federation.stage import FAILURES, Stage, conclude, fold
from fednas.federation.state import State
from fednas.inference.card import client_card, common_card
from fednas.planning.plan import Plan
from fednas.running import privacy
from fednas.running.round_bar import RoundBar
from fednas.secure.answerers import AnswererLog
from fednas.site.keeping import Adopt, Check
from fednas.site.storage import simulated_folder
from fednas.store.folder import RunFolder
from fednas.store.tables import MetricsFile, flat_row
from fednas.tracking.logger import Tracker

log = logging.getLogger(__name__)


@dataclass
class Driver:
    plan: Plan
    folder: RunFolder
    execute: Execute
    tracker: Tracker
    check_stop: Callable[[], None]

    def __post_init__(self) -> None:
        self._metrics = MetricsFile(self.folder.path)
        self._redone = False  # whether an earlier stage has run rounds in this process

    def run(self, stage: Stage) -> State:
        """From its checkpoints to its end."""
        checkpoints, settings = self.folder.checkpoints(stage.folder), self.plan.settings
        replaced = checkpoints.claim(stage.networks, self._redone)
        with suppress(Damaged):
            if stage.ended_by(state := checkpoints.load_final()):
                self._require_personal(stage, state)
                self._metrics.update(stage.name, state.history)
                return state
        state = checkpoints.load(partial(self._require_personal, stage)) or stage.initial_state()
        if settings.privacy.private and (replaced or not settings.privacy.repeatable):
            privacy.count_redrawn(settings, self.folder, stage.folder, state.round)
        if done := state.round:
            log.info("Continuing the %s after round %d of %d.", stage.name, done, stage.rounds)

        bar = RoundBar(stage, done)
        with bar.shown():
            for state in fold(stage, state, partial(self._channel, bar)):  # noqa: B020
                checkpoints.save(state)
                self._redone = True
                if settings.privacy.private:
                    privacy.count_rounds(self.folder)
                if not (stage.owes_scores(state) or stage.ended_by(state)):
                    self._report(stage, state, bar)
            state = conclude(stage, state, self._channel(bar))
            checkpoints.save_final(state)
            self._report(stage, state, bar)
        if (reason := stage.ended_by(state)) not in ("rounds", *FAILURES):
            log.info("%s ended the %s phase after round %d.", reason, stage.name, state.round)
        return state

    def score_latecomers(self, stage: Stage, state: State) -> State:
        """Give real sites that missed the selected round's scoring another chance."""
        if self.plan.roster.simulated or not isinstance(stage, Federated):
            return state
        completed = stage.with_late_scores(state, self._channel())
        if completed is not state:
            self.folder.checkpoints(stage.folder).save_final(completed)
        return completed

    def adopt(self, stage: Stage, state: State, results: dict[str, Any]) -> list[str]:
        """Have each site make the model that it scored in the selected round its own.

        Returns:
            The ids of the sites that have not confirmed it.
        """
        if not (isinstance(stage, Federated) and state.selected):
            return []
        snapshot, roster, by = state.selected.snapshot, self.plan.roster, f"val_{stage.select}"
        snapshot = stage.completed(snapshot, self._channel())
        holders = {client.index for client in stage.common_model_holders(snapshot)}
        clients = [client for client in roster.clients if stage.stores or client.index in holders]
        clients = list(filter(stage.serves, clients))
        # A longer run forgets the last round's extra score, and may select among the others.
        rows = [row for row in state.history[stage.eval_every - 1 :: stage.eval_every] if by in row]
        spare = max(rows, key=lambda row: row[by])["round"] if rows else None

        def adopting(client: Member) -> Request:
            about = stage.blueprints[client.index], roster, results, client.index
            task = Adopt(
                site=client.index,
                stage=stage.folder,
                round=snapshot.round,
                card=client_card(*about).stored() if stage.stores else None,
                common_card=common_card(*about).stored() if client.index in holders else None,
                spare=spare,
            )
            return Request(task)

        unconfirmed = []
        for client, receipt in zip(clients, self._ask(map(adopting, clients)), strict=True):
            if receipt and not receipt.found:  # it was lost, or the site was absent
                self._ask([stage.scoring_again(client, snapshot, results["clients"][client.index])])
                (receipt,) = self._ask([adopting(client)])
            if not (receipt and receipt.found):
                unconfirmed.append(client.id)
        return unconfirmed

    def _channel(self, bar: RoundBar | None = None) -> Channel:
        def on_answer(_: object) -> None:
            self.check_stop()
            if bar:
                bar.answered()

        answerers = AnswererLog(self.folder.path) if self.plan.settings.secure_aggregation else None
        return Channel(self.execute, self.plan.roster, on_answer, answerers)

    def _ask(self, questions: Iterable[Request]) -> list[Any]:
        return list(self._channel().ask(questions))

    def _require_personal(self, stage: Stage, state: State) -> None:
        latest = state.latest.personal
        selected = state.selected.snapshot.personal if state.selected else {}

        def checking(site: int) -> Request:
            needed = tuple({latest[site], selected.get(site, latest[site])})
            check = Check(site=site, stage=stage.folder, round=state.round, references=needed)
            return Request(check)

        for site, receipt in zip(latest, self._ask(map(checking, latest)), strict=True):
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
