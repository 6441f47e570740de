"""One run, from checked settings to a complete folder."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from fednas.config.combinations import refuse_nonsense
from fednas.config.settings import Settings
from fednas.data.files.cache import only_a_sample
from fednas.federation.devices import choose_device
from fednas.federation.executors.base import Workload
from fednas.federation.loop import conclude, federate
from fednas.federation.state import State
from fednas.federation.tasks import Execute, Score, Task
from fednas.federation.threads import thread_count
from fednas.heartbeat import activity
from fednas.planning.clients import load_federation
from fednas.planning.plan import Plan, Stage
from fednas.report import ensure_report
from fednas.running import conclusions, ledger, preview, provenance
from fednas.running.opening import show_opening, show_time
from fednas.running.round_bar import RoundBar
from fednas.stopping import stop_on_signals
from fednas.store.checkpoint import Checkpoints
from fednas.store.folder import RunFolder
from fednas.store.head_start import take_head_start
from fednas.store.identity import folder_name
from fednas.store.results import MetricsFile, flat_row, write_partition
from fednas.store.stored import StoredRun
from fednas.tracking.logger import Tracker

LONG_ROUND_SECONDS = 60

log = logging.getLogger(__name__)


def run_experiment(settings: Settings) -> StoredRun:
    """Start, continue or extend the run in `out`. A finished run is returned as it is.

    A dry run prints its estimates, and leaves a folder without results.
    """
    refuse_nonsense(settings)
    folder = RunFolder(out_folder(settings))
    # Once before the data is read, so that a refusal is quick.
    folder.refuse_another_run(provenance.of_settings(settings), settings.overwrite)
    ledger.refuse_overspending(settings, folder)
    with (
        stop_on_signals() as check_stop,
        thread_count(settings.threads),
        activity(lambda: "Preparing the run"),
    ):
        device = choose_device(settings.device)
        if device.type == "cpu" and (settings.compile or settings.precision != "float32"):
            log.warning(
                "compile=true and precision=bfloat16 are for GPUs. On a CPU they are slower."
            )
        if forecast := settings.dataset.forecast():
            preview.show_forecast(settings, forecast, device)
            if settings.dry_run:
                log.info("A dry run downloads nothing. `fednas prepare` does, with these settings.")
                return StoredRun(folder.path)
        if settings.dry_run:
            _dry_run(settings, folder, device)
            return StoredRun(folder.path)
        plan = Plan(settings, load_federation(settings))
        with folder.locked():
            identity = provenance.of_plan(plan, device)
            folder.claim(identity, settings.overwrite)
            if folder.finished:
                log.info("%s is finished already. overwrite=true starts it over.", folder.path)
            else:
                # A private run's noise and ε depend on all the rounds in its folder.
                if settings.out is None and not (settings.overwrite or settings.privacy.private):
                    take_head_start(folder, identity)
                _carry_out(plan, folder, device, check_stop)
            if settings.report:
                with activity(lambda: "Writing the report"):
                    ensure_report(StoredRun(folder.path))
    return StoredRun(folder.path)


def out_folder(settings: Settings) -> Path:
    return Path(settings.out or Path("runs", folder_name(settings.as_config()))).expanduser()


def _dry_run(settings: Settings, folder: RunFolder, device: torch.device) -> None:
    with only_a_sample():
        plan = Plan(settings, load_federation(settings))
    show_opening(plan, device, folder.path)
    if not folder.holds_a_run:  # even with overwrite=true, a dry run destroys nothing
        write_partition(folder.path, plan.federation)
    preview.show_dry_run(plan, device)


def _carry_out(
    plan: Plan, folder: RunFolder, device: torch.device, check_stop: Callable[[], None]
) -> None:
    settings = plan.settings
    write_partition(folder.path, plan.federation)
    show_opening(plan, device, folder.path)
    ledger.announce(plan)
    time_told = preview.show_time_ahead(plan, device, folder)
    workload = Workload(device, settings.threads, plan.clients_per_round)
    with settings.logger.track(folder.path, settings.as_config()) as tracker:
        ended: list[tuple[Stage, State]] = []
        stage: Stage | None = plan.first_stage()
        with settings.executor.start(workload) as execute:
            metrics = MetricsFile(folder.path)
            driver = _Driver(settings, folder, execute, tracker, check_stop, metrics, time_told)
            while stage is not None:
                ended.append((stage, driver.train(stage)))
                stage = plan.next_stage(*ended[-1])
        with activity(lambda: "Writing the results"):
            conclusions.write(plan, ended, folder)
            tracker.log_result(StoredRun(folder.path))


@dataclass
class _Driver:
    """Folds a stage's rounds, and passes each state to the disk, the screen and the logger."""

    settings: Settings
    folder: RunFolder
    execute: Execute
    tracker: Tracker
    check_stop: Callable[[], None]
    metrics: MetricsFile
    time_told: bool

    def train(self, stage: Stage) -> State:
        phase, checkpoints = stage.phase, self.folder.checkpoints(stage.checkpoint_name)
        ends_early = partial(phase.early_end.reason, eval_every=phase.eval_every)
        if ended := checkpoints.load_ended(phase.rounds, ends_early):
            self.metrics.update(phase.name, ended.history)
            return ended
        state = self._starting_state(stage, checkpoints)
        bar = RoundBar(phase.name, state.round, phase.rounds, phase.server.clients_per_round)

        def execute(tasks: Iterable[Task]) -> Iterator[Any]:
            tasks = iter(tasks)
            first = list(islice(tasks, 1))
            scoring = any(isinstance(task, Score) for task in first)
            for answer in bar.counting(self.execute(chain(first, tasks)), scoring):
                self.check_stop()
                yield answer

        with bar.shown():
            for state in federate(state, phase, execute, checkpoints):  # noqa: B020
                checkpoints.save(state)
                if not phase.ended_by(state):
                    self._report(phase.name, state, bar)
            state = conclude(state, phase, execute, checkpoints)
            checkpoints.save_final(state)
            self._report(phase.name, state, bar)
        if (reason := phase.ended_by(state)) not in ("rounds", "divergence"):
            log.info("%s ended the %s phase after round %d.", reason, phase.name, state.round)
        return state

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
        if bar.seconds_left and known and not self.time_told:
            show_time(self.settings, bar.seconds_left, f"more in the {phase} phase, at this pace")
            self.time_told = True
