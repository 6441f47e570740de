"""One run, from checked settings to a complete folder."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fednas.config.combinations import refuse_nonsense
from fednas.config.settings import Settings
from fednas.data.files.cache import only_a_sample
from fednas.errors import FedNASError
from fednas.federation.executors.devices import choose_device
from fednas.federation.stage import FAILURES, Stage
from fednas.federation.state import State
from fednas.heartbeat import activity
from fednas.on_device import thread_count
from fednas.planning.origin import given_origins
from fednas.planning.plan import Plan
from fednas.planning.simulation import Simulation
from fednas.planning.soundness import require_sound
from fednas.report import ensure_report
from fednas.running import conclusions, preview, privacy, provenance
from fednas.running.driver import Driver
from fednas.running.opening import show_opening
from fednas.stopping import stop_on_signals
from fednas.store import stored
from fednas.store.files import write_json
from fednas.store.folder import RunFolder
from fednas.store.identity import Identity, folder_name
from fednas.store.stored import StoredRun
from fednas.store.tables import write_partition

log = logging.getLogger(__name__)


def run_experiment(
    settings: Settings, changed_code: bool = False, sites_of: Callable[[Settings], Any] = Simulation
) -> StoredRun:
    """Start, continue or extend the run in `out`. A finished run is returned as it is.

    A dry run prints its estimates, and leaves a folder without results.
    """
    refuse_nonsense(settings)
    folder = out_folder(settings)
    # Once before the data is read, so that a refusal is quick.
    folder.refuse_another_run(Identity(settings.as_config()), settings.overwrite)
    privacy.refuse_overspending(settings, folder)
    with (
        stop_on_signals() as check_stop,
        thread_count(settings.threads),
        activity(lambda: "Preparing the run"),
    ):
        device = choose_device(settings.device)
        if forecast := settings.dataset.forecast():
            preview.show_forecast(settings, forecast, device)
        if settings.dry_run:
            _dry_run(settings, folder, device, downloads=bool(forecast))
            return StoredRun(folder.path)

        sites = sites_of(settings)
        plan = Plan(settings, sites.roster)
        identity, faults = _vetted(plan, sites, folder, device)
        identity = replace(identity, code_changed=changed_code)
        if not settings.overwrite and folder.reuse(identity):
            log.info("%s is finished already. overwrite=true starts it over.", folder.path)
            _report(settings, folder)
            return StoredRun(folder.path)
        with folder.locked():
            folder.claim(identity, settings.overwrite)
            if not folder.finished:  # another process may just have finished it
                _carry_out(plan, sites, folder, device, check_stop, faults)
            _report(settings, folder)
    return StoredRun(folder.path)


def _carry_out(
    plan: Plan,
    sites: Simulation,
    folder: RunFolder,
    device: torch.device,
    check_stop: Callable[[], None],
    faults: list[str],
) -> None:
    settings, origins = plan.settings, sites.origins()
    write_partition(folder.path, plan.roster)
    show_opening(plan, device, folder.path)
    privacy.announce(plan)
    for fault in faults:
        log.warning("%s", fault)
    seconds = preview.show_time_ahead(plan, device, folder)

    with settings.logger.track(folder.path, settings.as_config()) as tracker:
        with sites.start(folder.path, device, plan.clients_per_round, seconds) as execute:
            driver = Driver(plan, folder, execute, tracker, check_stop, time_told=bool(seconds))
            ended: list[tuple[Stage, State]] = []
            for make in plan.makers:
                if ended and ended[-1][0].ended_by(ended[-1][1]) in FAILURES:
                    break
                stage = make(ended[-1][0].hand_over(ended[-1][1]) if ended else plan.first_handover)
                ended.append((stage, driver.run(stage)))
            with activity(lambda: "Writing the results"):
                results = conclusions.results_of(plan, ended, folder, origins, faults)
                driver.adopt(*ended[-1], results)
        if results["genotype"]:
            write_json(folder.path / stored.GENOTYPE, results["genotype"])
        write_json(folder.path / stored.RESULTS, results)  # last: it marks the run as finished
        tracker.log_result(StoredRun(folder.path))


def out_folder(settings: Settings) -> RunFolder:
    if settings.out:
        return RunFolder(Path(settings.out).expanduser())
    folder = RunFolder(Path("runs", folder_name(settings.as_config())))
    code, aliases = provenance.own_code(settings)
    is_taken = code and folder.holds_a_run and folder.has_progress
    if is_taken and folder.identity().code not in (code, *aliases):  # each version has its own run
        return RunFolder(folder.path.with_name(f"{folder.path.name}-{code[:8]}"))
    return folder


def _vetted(
    plan: Plan, sites: Simulation, folder: RunFolder, device: torch.device
) -> tuple[Identity, list[str]]:
    """A run that has begun is not refused. Its results say what a new one would have been told."""
    settings = plan.settings
    begun = folder.holds_a_run and folder.has_progress and not settings.overwrite
    if begun:
        plan.noise_key = folder.identity().noise_key
    origins, faults = {}, []
    try:
        require_sound(plan, sites, origins := given_origins(settings))
    except FedNASError as fault:
        if not begun:
            raise
        faults.append(str(fault))
    return provenance.identity_of(plan, device, origins), faults


def _report(settings: Settings, folder: RunFolder) -> None:
    if settings.report:
        with activity(lambda: "Writing the report"):
            ensure_report(StoredRun(folder.path))


def _dry_run(settings: Settings, folder: RunFolder, device: torch.device, downloads: bool) -> None:
    if downloads:
        log.info("A dry run downloads nothing. `fednas prepare` does, with these settings.")
        return
    with only_a_sample():
        sites = Simulation(settings)
        plan = Plan(settings, sites.roster)
        require_sound(plan, sites, {})
    show_opening(plan, device, folder.path)
    if not folder.holds_a_run:  # even with overwrite=true, a dry run destroys nothing
        write_partition(folder.path, plan.roster)
    preview.show_dry_run(plan, device, len(sites.federation.images.pixels.open()))
