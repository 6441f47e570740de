"""Carry out one run: check it, claim its folder, run its stages, and write its results.

- `Sites` are the holders of the images: simulated clients on this machine, or real remote sites.
- A `Plan` holds the run's settings, clients and stages (phases, such as search and retrain).
- An `Identity` records what the run is made from, so that only the same run continues in a folder.
- A "latecomer" is a real site that returns after missing the final scoring or its model.
"""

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
from fednas.federation.stage import FAILURES, Stage
from fednas.federation.state import State
from fednas.heartbeat import activity
from fednas.inference.site_files import write_simulated_site_files
from fednas.on_device import thread_count
from fednas.planning.origin import given_origins
from fednas.planning.plan import Plan
from fednas.planning.simulation import Simulation, Sites
from fednas.planning.soundness import require_sound
from fednas.report import ensure_report
from fednas.running import conclusions, preview, privacy, provenance
from fednas.running.driver import Driver
from fednas.searches.setup import without_absent_budgets
from fednas.stopping import stop_on_signals
from fednas.store.folder import RunFolder
from fednas.store.identity import Identity, folder_name
from fednas.store.report_files import PAGE
from fednas.store.stored import StoredRun
from fednas.store.tables import write_partition

log = logging.getLogger(__name__)


def run_experiment(
    settings: Settings,
    changed_code: bool = False,
    sites_of: Callable[[Settings], Sites] = Simulation,
) -> StoredRun:
    """Start, continue or extend the run in `settings.out`, and return its folder's contents.

    A finished run is returned as it is. A dry run prints its estimates, and writes no results.

    Args:
        settings: All of the run's settings.
        changed_code: Whether to continue although the user's own code has changed since it began.
        sites_of: Opens the run's sites. By default, they are simulated on this machine.
    """
    refuse_nonsense(settings)
    folder = out_folder(settings)
    identity = replace(provenance.identity_from_settings(settings), code_changed=changed_code)
    folder.refuse_another_run(identity, settings.overwrite)  # before the slow reading of the data
    privacy.refuse_extension(settings, folder)
    with (
        stop_on_signals() as check_stop,
        thread_count(settings.threads),
        activity(lambda: "Preparing the run"),
    ):
        device = choose_device(settings.device)
        forecast = settings.dataset.forecast()  # None unless the data has yet to be downloaded
        if forecast:
            preview.show_forecast(settings, forecast, device)
        if settings.dry_run:
            _dry_run(settings, folder, device, needs_download=bool(forecast))
            return StoredRun(folder.path)

        stored = folder.identity() if folder.has_progress and not settings.overwrite else None
        with _suggest_resume(settings, folder, stored):
            sites = sites_of(settings)
        plan = Plan(without_absent_budgets(settings, sites.roster), sites.roster)
        identity = _check_and_identify(identity, stored, plan, sites, device)
        if not (stored and folder.reuse(identity)):
            with folder.locked():
                identity = folder.claim(identity, settings.overwrite)
                if not folder.finished:  # another process may just have finished it
                    _carry_out(plan, sites, folder, identity, device, check_stop)
        elif sites.await_latecomers(StoredRun(folder.path).results):
            # The results stay until the new ones replace them, so a kill leaves the run finished.
            with folder.locked():
                (folder.path / PAGE).unlink(missing_ok=True)
                _carry_out(plan, sites, folder, identity.continuing(stored), device, check_stop)
        else:
            log.info("%s is finished already. overwrite=true starts it over.", folder.path)
        if settings.report:
            with activity(lambda: "Writing the report"):
                ensure_report(StoredRun(folder.path))
    return StoredRun(folder.path)


def out_folder(settings: Settings) -> RunFolder:
    """Return the run's folder: `settings.out`, or else one in `runs/` named after the settings.

    If that default folder holds a run of another version of the user's own code, the checksum of
    the current code is added to the name.
    """
    if settings.out:
        return RunFolder(Path(settings.out).expanduser())
    folder = RunFolder(Path("runs", folder_name(settings.as_config())))
    identity = provenance.identity_from_settings(settings)
    if identity.code and folder.has_progress and not identity.has_code_of(folder.identity()):
        return RunFolder(folder.path.with_name(f"{folder.path.name}-{identity.code[:8]}"))
    return folder


def _carry_out(
    plan: Plan,
    sites: Sites,
    folder: RunFolder,
    identity: Identity,
    device: torch.device,
    check_stop: Callable[[], None],
) -> None:
    """Run the remaining stages, give each site its model, and write the results.

    Args:
        plan: The run's settings, clients and stages.
        sites: The sites that do the work.
        folder: The run's folder, which this process has locked.
        identity: What the folder records about the run.
        device: The device that simulated clients use.
        check_stop: Raises if the user has asked the run to stop.
    """
    write_partition(folder.path, plan.roster)
    preview.show_opening(plan, device, folder)
    privacy.log_guarantee(plan)
    for problem in identity.faults:
        log.warning("%s", problem)
    # If the first stage narrows down the candidate networks, the time is estimated after it.
    seconds = 0 if plan.stages[0].narrows else preview.show_time_ahead(plan, device, folder)

    with plan.settings.logger.track(folder.path, plan.settings.as_config()) as tracker:
        with sites.start(folder.path, device, plan.clients_per_round, seconds) as execute:
            driver = Driver(plan, folder, execute, tracker, check_stop)
            ended = _run_stages(driver, device)
            stage, state = ended[-1]
            state = driver.score_latecomers(stage, state)
            ended[-1] = stage, state
            with activity(lambda: "Writing the results"):
                results = conclusions.build_results(plan, ended, folder, identity, sites.origins())
                unconfirmed = driver.deliver_models(stage, state, results)
                if isinstance(sites, Simulation):  # a real site writes its own
                    write_simulated_site_files(folder.path, sites, stage, results)
        if folder.finished:  # only latecomers were waited for, and the others have their model
            owed = StoredRun(folder.path).results.get(conclusions.WITHOUT_MODEL, ())
            unconfirmed = [site for site in unconfirmed if site in owed]
        results = conclusions.add_sites_without_model(results, unconfirmed)
        conclusions.write_results(folder.path, ended, results)
        tracker.log_result(StoredRun(folder.path))


def _run_stages(driver: Driver, device: torch.device) -> list[tuple[Stage, State]]:
    """Run the plan's stages in order, until one fails. Return each with its final state.

    Args:
        driver: Holds the plan, and runs one stage at a time.
        device: The device on which the remaining time is estimated.
    """
    plan = driver.plan
    ended = []
    previous_result = plan.recipe.start
    for make_stage in plan.recipe.steps:
        stage = make_stage(previous_result)
        state = driver.run(stage)
        ended.append((stage, state))
        if stage.ended_by(state) in FAILURES or len(ended) == len(plan.recipe.steps):
            break
        previous_result = stage.hand_over(state)
        if stage.narrows:
            plan.foresee(previous_result)
            preview.show_time_ahead(plan, device, driver.folder)
    return ended


@contextmanager
def _suggest_resume(
    settings: Settings, folder: RunFolder, stored: Identity | None
) -> Iterator[None]:
    """Add a hint to use `fednas resume` to an error that the `with` block raises on reading data.

    The hint is added only if the run in `folder`, whose identity is `stored`, began under older
    rules for reading images than `settings` have. Today's rules may refuse that run's data.
    """
    try:
        yield
    except FedNASError as error:
        if stored and stored.environment["decoding"] != str(settings.dataset.version):
            hint = f"`{folder.resume_command}` reads the data as that run did."
            raise FedNASError(f"{error}\n{hint}") from error
        raise


def _check_and_identify(
    identity: Identity, stored: Identity | None, plan: Plan, sites: Sites, device: torch.device
) -> Identity:
    """Refuse a new run whose result would be wrong, and return the run's complete identity.

    A run that has already begun is not refused. The problem becomes a warning in its results.

    Args:
        identity: The part of the identity that was known before the data was read.
        stored: The identity in the run's folder, or None for a new run.
        plan: The run's plan. It takes over the stored run's noise key and weights' revisions.
        sites: The sites, which check whether a given model has seen their test images.
        device: The device that the run uses.
    """
    if stored:
        plan.noise_key = stored.noise_key
        plan.revisions = stored.revisions
    origins = given_origins(plan.settings)
    try:
        require_sound(plan, sites, origins)
    except FedNASError as problem:
        if not stored:
            raise
        identity = replace(identity, faults=[str(problem)])
    return provenance.complete_identity(identity, plan, device, origins)


def _dry_run(
    settings: Settings, folder: RunFolder, device: torch.device, needs_download: bool
) -> None:
    """Check the run on a sample of its data, and print its clients and its cost on `device`.

    Nothing is trained, and only partition.csv is written to `folder`. If the data `needs_download`,
    this only says how to get it.
    """
    if needs_download:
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
