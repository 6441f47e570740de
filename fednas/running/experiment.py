"""One run, from checked settings to a complete folder."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch

from fednas.config.combinations import refuse_nonsense
from fednas.config.settings import Settings
from fednas.data.files.cache import only_a_sample
from fednas.federation.devices import choose_device
from fednas.federation.executors.base import Workload
from fednas.federation.state import State
from fednas.federation.threads import thread_count
from fednas.heartbeat import activity
from fednas.planning.clients import as_begun, load_federation
from fednas.planning.outset import Outset
from fednas.planning.plan import Plan, Stage
from fednas.planning.pretrained import require_fit
from fednas.report import ensure_report
from fednas.running import conclusions, ledger, preview, provenance
from fednas.running.driver import Driver
from fednas.running.opening import show_opening
from fednas.running.soundness import require_sound
from fednas.stopping import stop_on_signals
from fednas.store.folder import RunFolder
from fednas.store.head_start import take_head_start
from fednas.store.identity import folder_name
from fednas.store.results import MetricsFile, write_partition
from fednas.store.stored import StoredRun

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
                "compile=true and precision=bfloat16 are for GPUs. On a CPU they are slower, "
                "except that a ResNet gains where the CPU has bfloat16 instructions."
            )
        if forecast := settings.dataset.forecast():
            preview.show_forecast(settings, forecast, device)
            if settings.dry_run:
                log.info("A dry run downloads nothing. `fednas prepare` does, with these settings.")
                return StoredRun(folder.path)
        if settings.dry_run:
            _dry_run(settings, folder, device)
            return StoredRun(folder.path)
        plan = _plan(settings, folder)
        identity = provenance.of_plan(plan, device)
        if not settings.overwrite and folder.reuse(identity):
            log.info("%s is finished already. overwrite=true starts it over.", folder.path)
            _report(settings, folder)
            return StoredRun(folder.path)
        with folder.locked():
            folder.claim(identity, settings.overwrite)
            if not folder.finished:  # another process may just have finished it
                # A private run's noise and ε depend on all the rounds in its folder.
                if settings.out is None and not (settings.overwrite or settings.privacy.private):
                    take_head_start(folder, identity)
                _carry_out(plan, folder, device, check_stop)
            _report(settings, folder)
    return StoredRun(folder.path)


def out_folder(settings: Settings) -> Path:
    return Path(settings.out or Path("runs", folder_name(settings.as_config()))).expanduser()


def _plan(settings: Settings, folder: RunFolder) -> Plan:
    begun = folder.holds_a_run and folder.has_progress and not settings.overwrite
    plan = Plan(settings, load_federation(as_begun(settings, folder) if begun else settings))
    if begun:
        plan.noise_key = folder.identity().noise_key
    else:
        require_fit(settings, plan.spec)
    require_sound(plan, begun)
    return plan


def _report(settings: Settings, folder: RunFolder) -> None:
    if settings.report:
        with activity(lambda: "Writing the report"):
            ensure_report(StoredRun(folder.path))


def _dry_run(settings: Settings, folder: RunFolder, device: torch.device) -> None:
    with only_a_sample():
        plan = _plan(settings, folder)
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
        outset = Outset(plan, plan.first_stage())  # whose refusals should not wait for a search
        with settings.executor.start(workload) as execute:
            metrics = MetricsFile(folder.path)
            driver = Driver(settings, folder, execute, tracker, check_stop, metrics, time_told)
            stage: Stage | None = outset.first_stage(driver.prepare)
            while stage is not None:
                ended.append((stage, driver.train(stage)))
                stage = plan.next_stage(*ended[-1])
        with activity(lambda: "Writing the results"):
            conclusions.write(plan, ended, folder, driver.prepared)
            tracker.log_result(StoredRun(folder.path))
