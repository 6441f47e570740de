"""One run, from checked settings to a complete folder."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from fednas.config.combinations import refuse_nonsense
from fednas.config.settings import Settings
from fednas.data.files.cache import only_a_sample
from fednas.errors import FedNASError
from fednas.federation.channel import Channel
from fednas.federation.executors.base import Workload
from fednas.federation.executors.devices import choose_device
from fednas.federation.executors.inline import Inline
from fednas.federation.stage import FAILURES
from fednas.heartbeat import activity
from fednas.inference.site_files import write_simulated_site_files
from fednas.on_device import thread_count
from fednas.planning.origin import given_origins
from fednas.planning.plan import Plan
from fednas.planning.simulation import Simulation, Sites
from fednas.planning.soundness import require_sound
from fednas.report import PAGE, ensure_report
from fednas.running import conclusions, preview, privacy, provenance
from fednas.running.driver import Driver
from fednas.searches.setup import without_absent_budgets
from fednas.stopping import stop_on_signals
from fednas.store.folder import RunFolder
from fednas.store.identity import Identity, folder_name
from fednas.store.stored import StoredRun
from fednas.store.tables import write_partition

log = logging.getLogger(__name__)


def run_experiment(
    settings: Settings,
    changed_code: bool = False,
    sites_of: Callable[[Settings], Sites] = Simulation,
) -> StoredRun:
    """Start, continue or extend the run in `out`. A finished run is returned as it is.

    A dry run prints its estimates, and leaves a folder without results.
    """
    refuse_nonsense(settings)
    folder = out_folder(settings)
    identity = replace(provenance.of_settings(settings), code_changed=changed_code)
    folder.refuse_another_run(identity, settings.overwrite)  # before the data is read: it is quick
    privacy.refuse_extension(settings, folder)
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

        began = folder.identity() if folder.has_progress and not settings.overwrite else None
        with _naming_resume(settings, folder, began):
            sites = sites_of(settings)
        plan = Plan(without_absent_budgets(settings, sites.roster), sites.roster)
        identity = _vetted(identity, began, plan, sites, device)
        if not (began and folder.reuse(identity)):
            with folder.locked():
                identity = folder.claim(identity, settings.overwrite)
                if not folder.finished:  # another process may just have finished it
                    _carry_out(plan, sites, folder, identity, device, check_stop)
        elif sites.await_latecomers(StoredRun(folder.path).results):
            # Its results stay until the new ones replace them, so a kill leaves it finished.
            with folder.locked():
                (folder.path / PAGE).unlink(missing_ok=True)
                _carry_out(plan, sites, folder, identity.continuing(began), device, check_stop)
        else:
            log.info("%s is finished already. overwrite=true starts it over.", folder.path)
        if settings.report:
            with activity(lambda: "Writing the report"):
                ensure_report(StoredRun(folder.path))
    return StoredRun(folder.path)


def _carry_out(
    plan: Plan,
    sites: Sites,
    folder: RunFolder,
    identity: Identity,
    device: torch.device,
    check_stop: Callable[[], None],
) -> None:
    write_partition(folder.path, plan.roster)
    preview.show_opening(plan, device, folder)
    privacy.announce(plan)
    for fault in identity.faults:
        log.warning("%s", fault)
    seconds = 0 if plan.stages[0].narrows else preview.show_time_ahead(plan, device, folder)

    with plan.settings.logger.track(folder.path, plan.settings.as_config()) as tracker:
        with sites.start(folder.path, device, plan.clients_per_round, seconds) as execute:
            driver, ended = Driver(plan, folder, execute, tracker, check_stop), []
            previous = plan.recipe.start
            for number, step in enumerate(plan.recipe.steps, 1):
                stage = step(previous)
                ended.append((stage, state := driver.run(stage)))
                if stage.ended_by(state) in FAILURES or number == len(plan.recipe.steps):
                    break
                previous = stage.hand_over(state)
                if stage.narrows:
                    plan.foresee(previous)
                    preview.show_time_ahead(plan, device, folder)
            ended[-1] = stage, driver.score_latecomers(stage, state)
            with activity(lambda: "Writing the results"):
                results = conclusions.results_of(plan, ended, folder, identity, sites.origins())
                unconfirmed = driver.adopt(*ended[-1], results)
                if isinstance(sites, Simulation):  # a real site writes its own
                    write_simulated_site_files(folder.path, sites, stage, results)
        if folder.finished:  # it has waited for latecomers only, and the others have their model
            owed = StoredRun(folder.path).results.get(conclusions.WITHOUT_MODEL, ())
            unconfirmed = [site for site in unconfirmed if site in owed]
        results = conclusions.with_deliveries(results, unconfirmed)
        conclusions.write(folder.path, ended, results)
        tracker.log_result(StoredRun(folder.path))


def out_folder(settings: Settings) -> RunFolder:
    """By default, each version of the user's own code has a run of its own."""
    if settings.out:
        return RunFolder(Path(settings.out).expanduser())
    folder = RunFolder(Path("runs", folder_name(settings.as_config())))
    ours = provenance.of_settings(settings)
    if ours.code and folder.has_progress and not ours.has_code_of(folder.identity()):
        return RunFolder(folder.path.with_name(f"{folder.path.name}-{ours.code[:8]}"))
    return folder


@contextmanager
def _naming_resume(settings: Settings, folder: RunFolder, began: Identity | None) -> Iterator[None]:
    """Today's rules may refuse the data on which a stored run began."""
    try:
        yield
    except FedNASError as error:
        if began and began.environment["decoding"] != str(settings.dataset.version):
            hint = f"`{folder.resume_command}` reads the data as that run did."
            raise FedNASError(f"{error}\n{hint}") from error
        raise


def _vetted(
    identity: Identity, began: Identity | None, plan: Plan, sites: Sites, device: torch.device
) -> Identity:
    """A run that has begun is not refused. Its results say what a new one would have been told."""
    if began:
        plan.noise_key, plan.revisions = began.noise_key, began.revisions
    origins = given_origins(plan.settings)
    try:
        require_sound(plan, sites, origins)
    except FedNASError as fault:
        if not began:
            raise
        identity = replace(identity, faults=[str(fault)])
    return provenance.completed(identity, plan, device, origins)


def _dry_run(settings: Settings, folder: RunFolder, device: torch.device, downloads: bool) -> None:
    if downloads:
        log.info("A dry run downloads nothing. `fednas prepare` does, with these settings.")
        return
    with only_a_sample():
        sites = Simulation(settings)
        plan = Plan(settings, sites.roster)
        require_sound(plan, sites, given_origins(settings))
    preview.show_opening(plan, device, folder)
    if not folder.holds_a_run:  # even with overwrite=true, a dry run destroys nothing
        write_partition(folder.path, plan.roster)
    with Inline().start(Workload(sites.holdings(folder.path), device, 1, 1)) as execute:
        if narrowed := plan.recipe.rehearse(Channel(execute, plan.roster)):
            plan.foresee(narrowed)
    preview.show_dry_run(plan, device, len(sites.federation.images.pixels.open()))
