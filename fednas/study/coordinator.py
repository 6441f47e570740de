"""The coordinator of a study, which is what `fednas serve` runs. It holds no data.

A study is an ordinary run whose clients are sites on other machines. The `Hub` sends messages to
them. An origin is a set of checksums that says which data a genotype or a model has been made from.
"""

import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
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
from fednas.study.opening import FIRST_CALL_SECONDS, NO_SITE, Opening
from fednas.study.participant import OWN_READERS
from fednas.study.profiles import Membership
from fednas.study.site_configs import SiteConfigs

log = logging.getLogger(__name__)


class RemoteSites:
    """The sites of a study, with the methods that `run_experiment` also uses on simulated ones.

    Attributes:
        roster: The sites' names, classes and numbers of images.
    """

    def __init__(
        self, hub: Hub, settings: Settings, folder: RunFolder, deadline: float | None
    ) -> None:
        """Wait for the sites and settle who takes part, unless the run's folder has that stored.

        Args:
            hub: Sends messages to the enrolled sites, and collects their answers.
            settings: The study's settings.
            folder: The run's folder at the coordinator.
            deadline: The seconds after which a step goes on without a site, or None to wait.
        """
        self._hub = hub
        self._deadline = deadline
        self._exchange = partial(hub.exchange, deadline=deadline)
        self._start_origins = list(chain.from_iterable(given_origins(settings).values()))
        log.info("Serving %s at %s.", choose_from(list(hub.enrolment.users)), hub.enrolment.address)

        path = folder.path / PROFILES
        stored = None
        if not settings.overwrite and (folder.has_progress or path.exists()):
            stored = Membership.load(path)
        study_id = stored.study_id if stored else secrets.token_hex(8)
        configs = SiteConfigs(settings, self._start_origins, study_id)
        # From its first task on, sites are bound to their numbers and to each other's keys.
        if stored and (folder.has_progress or stored.terms_sha256 == configs.sha256):
            self._membership = stored
        else:
            self._membership = Opening(hub, configs, deadline).settle_membership()
        self.roster = self._membership.roster()

        assignments = configs.final_assignments(self._membership.sites, self._membership.absentees)
        for site, assignment in assignments.items():
            hub.mailbox(site).config_json = configs.json_for(assignment)

    def origins(self) -> list[Origin]:
        """Return the origin of each site's data, in the keyed form that may be stored."""
        profiles = self._membership.sites.values()
        origins = (Origin.model_validate(profile.origin) for profile in profiles)
        return [origin.shareable(checksum_key(), of_real_site=True) for origin in origins]

    def leaking(self, origins: Sequence[Origin]) -> list[Origin]:
        """Return those of the origins whose data, by a site's own check, may hold its test images.

        Args:
            origins: The origins of a genotype or of weights that the study starts from.
        """
        leaks = {index for profile in self._membership.sites.values() for index in profile.leaks}
        return [
            origin
            for index, origin in enumerate(self._start_origins)
            if index in leaks and origin in origins
        ]

    def await_latecomers(self, results: Mapping[str, Any]) -> bool:
        """Make later exchanges wait only for the sites that lack their score or their model.

        Args:
            results: The content of the finished study's results.json.

        Returns:
            Whether any such site is still enrolled.
        """
        incomplete = {*results.get(UNSCORED, ()), *results.get(WITHOUT_MODEL, ())}
        latecomers = sorted(incomplete & self._hub.enrolment.users.keys())
        if not latecomers:
            return False
        log.info("The study has finished. It now waits for %s.", choose_from(latecomers))
        # A site that returns has to connect, and to read its images, before it can answer.
        deadline = None if self._deadline is None else max(self._deadline, FIRST_CALL_SECONDS)
        excused = self._membership.sites.keys() - set(latecomers)
        self._exchange = partial(
            self._hub.exchange, deadline=deadline, linger=True, excused=excused
        )
        return True

    @contextmanager
    def start(self, run: Path, *_: Any) -> Iterator[Execute]:
        """Store who takes part, and yield the function that sends tasks and returns the answers.

        Args:
            run: The run's folder. The other arguments concern only simulated sites.
        """
        self._membership.save(run / PROFILES)
        self._hub.turn_away_all_but(self._membership.sites, farewells.TOO_LATE)
        yield partial(self._exchange, list(self._membership.sites))


def is_secure_by_default(config: dict[str, Any]) -> bool:
    """Return the default of `secure_aggregation`: true, unless this study has begun without it.

    Args:
        config: The study's settings, as nested dicts. They name its folder.
    """
    plain = Settings.checked(config | {"secure_aggregation": False})
    folder = out_folder(plain)
    if plain.overwrite or not folder.has_progress:
        return True
    return bool(folder.identity().config.get("secure_aggregation"))


def serve(hub: Hub, config: dict[str, Any], deadline: float | None) -> StoredRun:
    """Start, continue or extend a study, and tell its sites when it has ended.

    Args:
        hub: Sends messages to the enrolled sites, and collects their answers.
        config: The study's settings, as nested dicts.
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
        run = run_experiment(
            settings, sites_of=lambda _: RemoteSites(hub, settings, folder, deadline)
        )
    except FedNASError as error:
        # Once a study has progress, its sites wait until the operator has mended the cause.
        has_opened = any(mailbox.config_json for mailbox in hub.mailboxes.values())
        if has_opened and not folder.has_progress:
            farewells.send_after_failure(hub, error)
        raise
    farewells.send_after_study(hub, run.results)
    return run
