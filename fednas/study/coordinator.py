"""The coordinator of a real study: a run whose sites are on other machines. It holds no data."""

import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from fednas.config.settings import Settings
from fednas.errors import FedNASError, choose_from
from fednas.federation.channel import Execute
from fednas.federation.coverage import UNSCORED
from fednas.planning.origin import given_origins
from fednas.running.conclusions import WITHOUT_MODEL
from fednas.running.experiment import out_folder, run_experiment
from fednas.site.origin import Origin, checksum_key
from fednas.store.folder import PROFILES, RunFolder
from fednas.store.stored import StoredRun
from fednas.study import farewells
from fednas.study.hub import Hub
from fednas.study.opening import CALL_SECONDS, NO_SITE, Opening
from fednas.study.participant import OWN_READERS
from fednas.study.profiles import Membership
from fednas.study.terms import Terms

log = logging.getLogger(__name__)


class Study:
    """The `Sites` of a real study. Making one opens the study, unless its folder has begun it."""

    def __init__(
        self, hub: Hub, settings: Settings, folder: RunFolder, deadline: float | None
    ) -> None:
        self._hub = hub
        self._deadline = deadline
        self._exchange = partial(hub.exchange, deadline=deadline)
        self._given = [origin for group in given_origins(settings).values() for origin in group]
        log.info("Serving %s at %s.", choose_from(list(hub.enrolment.users)), hub.enrolment.address)

        path, stored = folder.path / PROFILES, None
        if not settings.overwrite and (folder.has_progress or path.exists()):
            stored = Membership.load(path)
        terms = Terms(settings, self._given, stored.study_id if stored else secrets.token_hex(8))
        # From its first task on, sites are bound to their numbers and to each other's keys.
        if stored and (folder.has_progress or stored.terms_sha256 == terms.sha256):
            self._membership = stored
        else:
            self._membership = Opening(hub, terms, deadline).membership()
        self.roster = self._membership.roster()

        places = terms.final_places(self._membership.sites, self._membership.absentees)
        for site, place in places.items():
            hub.mailbox(site).terms = terms.written(place)

    def origins(self) -> list[Origin]:
        profiles = self._membership.sites.values()
        origins = (Origin.model_validate(profile.origin) for profile in profiles)
        return [origin.shareable(checksum_key(), of_real_site=True) for origin in origins]

    def leaking(self, given: Sequence[Origin]) -> list[Origin]:
        leaks = {index for profile in self._membership.sites.values() for index in profile.leaks}
        leaking = [origin for index, origin in enumerate(self._given) if index in leaks]
        return [origin for origin in leaking if origin in given]

    def await_latecomers(self, results: Mapping[str, Any]) -> bool:
        owed = {*results.get(UNSCORED, ()), *results.get(WITHOUT_MODEL, ())}
        latecomers = sorted(owed & self._hub.enrolment.users.keys())
        if not latecomers:
            return False
        log.info("The study has finished. It now waits for %s.", choose_from(latecomers))
        # A site that returns has to call, and to read its images, before it can answer.
        deadline = None if self._deadline is None else max(self._deadline, CALL_SECONDS)
        excused = self._membership.sites.keys() - set(latecomers)
        self._exchange = partial(
            self._hub.exchange, deadline=deadline, linger=True, excused=excused
        )
        return True

    @contextmanager
    def start(self, run: Path, *_: Any) -> Iterator[Execute]:
        self._membership.save(run / PROFILES)
        self._hub.turn_away_all_but(self._membership.sites, farewells.TOO_LATE)
        yield partial(self._exchange, list(self._membership.sites))


def masks_by_default(config: dict[str, Any]) -> bool:
    """Tell whether a study has secure aggregation unasked: it has, unless it has begun without."""
    plain = Settings.checked(config | {"secure_aggregation": False})
    folder = out_folder(plain)
    if plain.overwrite or not folder.has_progress:
        return True
    return bool(folder.identity().config.get("secure_aggregation"))


def serve(hub: Hub, config: dict[str, Any], deadline: float | None) -> StoredRun:
    """Start, continue or extend a study, and tell its sites when it has ended.

    Args:
        hub: The way to the enrolled sites.
        config: The study's composed settings.
        deadline: The seconds after which a step goes on without a site, or None to wait.
    """
    settings = Settings.checked(config)
    is_natural = settings.partition.name in ("auto", "natural")
    if settings.dataset.name not in OWN_READERS or not is_natural:
        raise FedNASError(
            f"A study's clients are its sites, with their own images. Remove dataset="
            f"{settings.dataset.name} and partition={settings.partition.name}."
        )
    if not hub.enrolment.users:
        raise FedNASError(NO_SITE)

    folder = out_folder(settings)
    try:
        run = run_experiment(settings, sites_of=lambda _: Study(hub, settings, folder, deadline))
    except FedNASError as error:
        # Once a study has progress, its sites wait until the operator has mended the cause.
        has_opened = any(mailbox.terms for mailbox in hub.mailboxes.values())
        if has_opened and not folder.has_progress:
            farewells.after_failure(hub, error)
        raise
    farewells.after_study(hub, run.results)
    return run
