"""Run a stage round by round, and save, display and log each round.

A `Stage` is one phase of a run, such as the search or the retraining. Its `State` holds the latest
global model, the round that validation has selected so far, and the history of metrics. A site
(one client) may keep personal tensors, which the coordinator knows only by their checksums.
A `Channel` sends tasks to the sites, and returns their answers.
"""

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
from fednas.federation.stage import FAILURES, Stage, conclude, run_rounds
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
    """Runs the stages of one run, one at a time.

    Args:
        plan: The run's settings and clients.
        folder: Receives the checkpoints and metrics.csv.
        execute: Has the sites perform tasks.
        tracker: Logs each round, for example to W&B.
        check_stop: Raises if the user has asked the run to stop.
    """

    plan: Plan
    folder: RunFolder
    execute: Execute
    tracker: Tracker
    check_stop: Callable[[], None]

    def __post_init__(self) -> None:
        """Open the run's metrics.csv. No round has run in this process yet."""
        self._metrics = MetricsFile(self.folder.path)
        self._has_run_rounds = False  # once it has, later stages' checkpoints may be stale

    def run(self, stage: Stage) -> State:
        """Run a stage from its last checkpoint to its end, and return its final state.

        A stage that has already ended is only loaded.
        """
        settings = self.plan.settings
        checkpoints = self.folder.checkpoints(stage.folder)
        was_replaced = checkpoints.claim(stage.networks, self._has_run_rounds)
        with suppress(Damaged):
            state = checkpoints.load_final()
            if stage.ended_by(state):
                self._require_personal_tensors(stage, state)
                self._metrics.update(stage.name, state.history)
                return state
        check = partial(self._require_personal_tensors, stage)
        state = checkpoints.load(check) or stage.initial_state()
        if settings.privacy.private and (was_replaced or not settings.privacy.repeatable):
            privacy.count_redrawn(settings, self.folder, stage.folder, state.round)
        if state.round:
            message = "Continuing the %s after round %d of %d."
            log.info(message, stage.name, state.round, stage.rounds)

        bar = RoundBar(stage, state.round)
        with bar.shown():
            for state in run_rounds(stage, state, partial(self._open_channel, bar)):  # noqa: B020
                checkpoints.save(state)
                self._has_run_rounds = True
                if settings.privacy.private:
                    privacy.count_rounds(self.folder)
                if not (stage.owes_scores(state) or stage.ended_by(state)):
                    self._report_round(stage, state, bar)
            state = conclude(stage, state, self._open_channel(bar))
            checkpoints.save_final(state)
            self._report_round(stage, state, bar)
        reason = stage.ended_by(state)
        if reason not in ("rounds", *FAILURES):
            log.info("The %s phase ended after round %d: %s.", stage.name, state.round, reason)
        return state

    def score_latecomers(self, stage: Stage, state: State) -> State:
        """Ask real sites that missed the selected round's scoring once more.

        Returns:
            The ended stage's `state`, with any new scores added. It is saved too.
        """
        if self.plan.roster.simulated or not isinstance(stage, Federated):
            return state
        completed = stage.with_late_scores(state, self._open_channel())
        if completed is not state:
            self.folder.checkpoints(stage.folder).save_final(completed)
        return completed

    def deliver_models(self, stage: Stage, state: State, results: dict[str, Any]) -> list[str]:
        """Have each site store, as its final model, the one that it scored in the selected round.

        Args:
            stage: The run's last stage.
            state: That stage's final state.
            results: The contents of results.json, from which each model's description is made.

        Returns:
            The ids of the sites that have not confirmed that they have their model.
        """
        if not (isinstance(stage, Federated) and state.selected):
            return []
        roster = self.plan.roster
        snapshot = stage.completed(state.selected.snapshot, self._open_channel())
        holders = {client.index for client in stage.common_model_holders(snapshot)}
        clients = [
            client
            for client in roster.clients
            if (stage.stores or client.index in holders) and stage.serves(client)
        ]
        spare_round = _best_scheduled_round(stage, state)

        def adopt_request(client: Member) -> Request:
            card_inputs = stage.blueprints[client.index], roster, results, client.index
            task = Adopt(
                site=client.index,
                stage=stage.folder,
                round=snapshot.round,
                card=client_card(*card_inputs).stored() if stage.stores else None,
                common_card=common_card(*card_inputs).stored() if client.index in holders else None,
                spare=spare_round,
            )
            return Request(task)

        unconfirmed = []
        for client, receipt in zip(clients, self._ask(map(adopt_request, clients)), strict=True):
            if receipt and not receipt.found:  # the model was lost, or the site missed the scoring
                self._ask(
                    [stage.rescore_request(client, snapshot, results["clients"][client.index])]
                )
                (receipt,) = self._ask([adopt_request(client)])
            if not (receipt and receipt.found):
                unconfirmed.append(client.id)
        return unconfirmed

    def _open_channel(self, bar: RoundBar | None = None) -> Channel:
        """Make a channel to the sites. Each answer checks for a stop, and advances any `bar`."""

        def on_answer(_: object) -> None:
            self.check_stop()
            if bar:
                bar.count_task()

        answerers = AnswererLog(self.folder.path) if self.plan.settings.secure_aggregation else None
        return Channel(self.execute, self.plan.roster, on_answer, answerers)

    def _ask(self, requests: Iterable[Request]) -> list[Any]:
        """Send the tasks to their sites. Return the answers in order, with None for a failure."""
        return list(self._open_channel().ask(requests))

    def _require_personal_tensors(self, stage: Stage, state: State) -> None:
        """Check that each site still has the personal tensors that a stage's checkpoint refers to.

        Raises:
            Damaged: If a simulated site has lost them, so that the run goes back a round.
            FedNASError: If a real site has lost them.
        """
        latest = state.latest.personal
        selected = state.selected.snapshot.personal if state.selected else {}

        def check_request(site: int) -> Request:
            needed = tuple({latest[site], selected.get(site, latest[site])})
            check = Check(site=site, stage=stage.folder, round=state.round, references=needed)
            return Request(check)

        for site, receipt in zip(latest, self._ask(map(check_request, latest)), strict=True):
            if receipt and not receipt.found:
                if self.plan.roster.simulated:
                    raise Damaged(simulated_folder(self.folder.path, site).path / stage.folder)
                # One real site's claim must not undo everyone's rounds.
                raise FedNASError(
                    f"Site {self.plan.roster.clients[site].id!r} has lost its personal tensors. "
                    "Let it join with the out= that it had, or start over with overwrite=true."
                )

    def _report_round(self, stage: Stage, state: State, bar: RoundBar) -> None:
        """Pass the metrics of the state's last round to metrics.csv, the tracker and the bar."""
        self._metrics.update(stage.name, state.history)
        self.tracker.log_round(stage.name, flat_row(state.history[-1]))
        bar.round_ended(state.history[-1])


def _best_scheduled_round(stage: Stage, state: State) -> int | None:
    """Return the round with the best validation score among the multiples of `eval_every`, if any.

    Sites keep that round's model too. An extended run forgets the extra scoring of today's last
    round, and may then select this one.
    """
    measure = f"val_{stage.select}"
    scheduled = state.history[stage.eval_every - 1 :: stage.eval_every]
    rows = [row for row in scheduled if measure in row]
    return max(rows, key=lambda row: row[measure])["round"] if rows else None
