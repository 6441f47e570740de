"""The sites of a real study, as the coordinator comes to know them. It holds no data of its own."""

import hashlib
import json
import logging
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError

import fednas
from fednas.config.settings import Settings
from fednas.data.files.scale import Decoding
from fednas.data.images import natural_order
from fednas.data.labels.spelling import merge_classes
from fednas.errors import FedNASError, some_of
from fednas.federation.channel import Envelope, Execute
from fednas.federation.roster import Member, Roster
from fednas.planning.origin import given_origins
from fednas.running.experiment import out_folder, run_experiment
from fednas.searches.setup import unseen_clients
from fednas.site.messages import Message
from fednas.site.origin import Origin, checksum_key
from fednas.store import migrate
from fednas.store.files import write_json
from fednas.store.folder import PROFILES, RunFolder
from fednas.store.identity import BY_CONTENT, FREE, flattened
from fednas.store.stored import StoredRun
from fednas.study.hub import Hub
from fednas.study.participant import OWN_READERS
from fednas.study.wire import DESCRIBE, FAREWELL, Assignment, Profile, StudyConfig

FORMAT = 2  # of profiles.json
PROFILE_BYTES = 2**22
FAREWELL_SECONDS = 10
STORED = TypeAdapter(dict[str, Profile])

log = logging.getLogger(__name__)


class Disagreement(FedNASError):
    pass


class Study:
    """The `Sites` of a real study."""

    def __init__(
        self, hub: Hub, settings: Settings, folder: RunFolder, deadline: float | None
    ) -> None:
        self._hub, self._settings, self._deadline = hub, settings, deadline
        self._given = [each for origins in given_origins(settings).values() for each in origins]
        begun = folder.has_progress and not settings.overwrite
        stored = folder.path / PROFILES
        if begun or (stored.exists() and not settings.overwrite):  # sites may know its id by now
            self._id, self._profiles = _stored(stored)
        else:
            self._id = secrets.token_hex(8)
        if not begun:
            self._profiles = self._described(self._first())
            require_agreement(self._profiles, settings)
            self._assign(begun=False)
            self._profiles = self._described(list(self._profiles))
            require_agreement(self._profiles, settings)
        self.roster = self._roster(self._assign(begun=True))

    def origins(self) -> list[Origin]:
        origins = (Origin.model_validate(profile.origin) for profile in self._profiles.values())
        return [origin.shareable(checksum_key(), of_real_site=True) for origin in origins]

    def leaking(self, given: Sequence[Origin]) -> list[Origin]:
        leaks = {index for each in self._profiles.values() for index in each.leaks}
        return [each for index, each in enumerate(self._given) if index in leaks and each in given]

    @contextmanager
    def start(self, run: Path, *_: Any) -> Iterator[Execute]:
        sites = STORED.dump_python(self._profiles, mode="json")
        write_json(run / PROFILES, {"format": FORMAT, "study_id": self._id, "sites": sites})
        yield partial(self._hub.exchange, list(self._profiles), deadline=self._deadline)

    def _first(self) -> list[str]:
        """Those that begin the study. Under a deadline, those that have called by then."""
        mailboxes, enrolled = (
            self._hub.mailboxes,
            sorted(self._hub.enrolment.users, key=natural_order),
        )
        for site in enrolled:
            mailboxes[site].terms = self._terms(None)
        log.info(
            "Serving %s at %s.", some_of(list(map(repr, enrolled))), self._hub.enrolment.address
        )
        if self._deadline is None:
            return enrolled
        since = time.monotonic()
        while not all(heard := [mailboxes[site].heard for site in enrolled]):
            since = since if any(heard) else time.monotonic()
            if time.monotonic() - since > max(self._deadline, 3 * FAREWELL_SECONDS):
                break
            self._hub.raise_failure()
            time.sleep(0.2)
        return [site for site, has_called in zip(enrolled, heard, strict=True) if has_called]

    def _described(self, sites: list[str]) -> dict[str, Profile]:
        envelopes = (
            Envelope(index, Message(DESCRIBE, b""), PROFILE_BYTES) for index in range(len(sites))
        )
        profiles = {}
        for site, answer in zip(sites, self._hub.exchange(sites, envelopes, None), strict=True):
            if answer is not None:  # and so it is still enrolled
                profiles[site] = _checked(site, answer.header)
        if len(profiles) < len(sites) and any(each.counts for each in profiles.values()):
            raise FedNASError("A site was removed as the study began. Run the same command again.")
        return profiles

    def _assign(self, begun: bool) -> tuple[str, ...]:
        """Tell each site its place, and give the classes."""
        profiles = list(self._profiles.values())
        classes, _ = merge_classes(profile.classes for profile in profiles)
        if len(classes) < 2:
            raise FedNASError("A study needs two classes or more between its sites. Add some.")
        unseen = unseen_clients(self._settings, list(self._profiles))
        public_keys = tuple(profile.public_key for profile in profiles if profile.public_key)
        rotation_secrets = profiles[0].rotation_secrets if begun else ()
        counts = {len(public_keys), len(rotation_secrets)} if begun else {len(public_keys)}
        if self._settings.secure_aggregation and counts != {len(profiles)}:
            raise FedNASError("A site sent no keys. Let it install this version of FedNAS.")
        for index, (site, profile) in enumerate(self._profiles.items()):
            assignment = Assignment(
                index=index,
                classes=classes,
                unseen=index in unseen,
                sha256=profile.sha256 if begun else None,
                public_keys=public_keys,
                rotation_secret=rotation_secrets[index] if rotation_secrets else None,
            )
            self._hub.mailbox(site).terms = self._terms(assignment)
        return classes

    def _terms(self, assignment: Assignment | None) -> bytes:
        config = config_of(self._settings, self._given, assignment, self._id)
        return config.model_dump_json().encode()

    def _roster(self, classes: tuple[str, ...]) -> Roster:
        profiles, members = self._profiles, []
        for index, (site, profile) in enumerate(profiles.items()):
            if [*map(len, profile.counts)] != [len(classes)] * 3 or not all(
                map(any, profile.counts)
            ):
                raise FedNASError(f"Site {site!r} has no images in one of its splits. Remove it.")
            members.append(Member(index, site, np.array(profile.counts), profile.min_images))

        def checksum(field: str) -> str:
            each = [(site, getattr(profile, field)) for site, profile in profiles.items()]
            return hashlib.sha256(json.dumps(each).encode()).hexdigest()

        facts: dict[str, Any] = {"simulated": False, "natural_clients": True}
        facts |= dict.fromkeys(("data_sha256", "splits_sha256"), checksum("sha256"))
        facts["test_images_sha256"] = checksum("tests_sha256")
        without = [repr(site) for site in self._hub.enrolment.users if site not in profiles]
        channels, height, width = next(iter(profiles.values())).shape
        return Roster(
            classes,
            channels,
            (height, width),
            tuple(members),
            decoding=max(map(_decoding, profiles.values()), key=lambda x: bool(x and x.scale)),
            facts=facts,
            warnings=(f"The study began without {some_of(without)}.",) * bool(without),
            simulated=False,
        )


def config_of(
    settings: Settings, given: Sequence[Origin], assignment: Assignment | None, study_id: str
) -> StudyConfig:
    """Give what a site is told of the study."""
    config = settings.as_config()
    told = flattened({key: config[key] for key in config if key not in FREE})
    # A site learns whether there is such a file, and never its path.
    told |= {key: bool(told[key]) for key in told.keys() & BY_CONTENT}
    origins = tuple(each.model_dump(mode="json") for each in given)
    return StudyConfig(
        version=fednas.__version__,
        study_id=study_id,
        settings=told,
        origins=origins,
        assignment=assignment,
    )


def masks_by_default(config: dict[str, Any]) -> bool:
    """A study has secure aggregation, unless it has begun without."""
    plain = Settings.checked(config | {"secure_aggregation": False})
    folder = out_folder(plain)
    if plain.overwrite or not folder.has_progress:
        return True
    return bool(folder.identity().config.get("secure_aggregation"))


def serve(hub: Hub, config: dict[str, Any], deadline: float | None) -> StoredRun:
    settings = Settings.checked(config)
    if settings.dataset.name not in OWN_READERS or settings.partition.name not in (
        "auto",
        "natural",
    ):
        raise FedNASError(
            f"A study's clients are its sites, with their own images. Remove dataset="
            f"{settings.dataset.name} and partition={settings.partition.name}."
        )
    if not hub.enrolment.users:
        raise FedNASError("No site is enrolled. Add some with `fednas enrol KITS SITE…`.")
    folder = out_folder(settings)
    try:
        run = run_experiment(settings, sites_of=lambda _: Study(hub, settings, folder, deadline))
    except FedNASError as error:
        # Sites wait for a study that has begun. They hear no path of this machine.
        if not folder.has_progress and any(mailbox.terms for mailbox in hub.mailboxes.values()):
            _say_farewell(
                hub, str(error) if isinstance(error, Disagreement) else "its log says why."
            )
        raise
    _say_farewell(hub)
    return run


def _say_farewell(hub: Hub, trouble: str = "") -> None:
    """So that the sites end too. One that is not there finds out when it cannot connect."""
    sites, message = list(hub.enrolment.users), Message(FAREWELL, trouble.encode())
    envelopes = (Envelope(index, message, 1024) for index in range(len(sites)))
    list(hub.exchange(sites, envelopes, FAREWELL_SECONDS, linger=True))


def _checked(site: str, header: bytes) -> Profile:
    try:
        profile = Profile.model_validate_json(header, extra="ignore")
        _decoding(profile)
        if profile.counts:
            Origin.model_validate(profile.origin)
    except ValidationError:
        raise FedNASError(
            f"Site {site!r} described its data in a malformed way. Let it install this version of "
            "FedNAS, or remove it with `fednas enrol KITS --remove SITE`."
        ) from None
    return profile


def _stored(path: Path) -> tuple[str, dict[str, Profile]]:
    """Give the study's id, and its sites' profiles."""
    try:
        fields = json.loads(path.read_bytes())
        migrate.require_format(fields["format"], (1, FORMAT), path)
        return str(fields.get("study_id", "")), STORED.validate_python(fields["sites"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise FedNASError(
            f"{path.parent} holds a simulation, or its {path.name} is damaged. Restore that, or "
            "choose another out=."
        ) from error


def _decoding(profile: Profile) -> Decoding | None:
    return TypeAdapter(Decoding | None).validate_python(profile.decoding)


def require_agreement(profiles: Mapping[str, Profile], settings: Settings) -> None:
    def require_one(what: str, values: Mapping[str, Any], fix: str) -> None:
        holders: dict[Any, str] = {}
        for holder, value in values.items():
            holders.setdefault(value, holder)
        if len(holders) > 1:
            found = some_of([f"{holder} has {value}" for value, holder in holders.items()])
            raise Disagreement(f"The {what} differ: {found}. {fix}")

    def of_sites(value: Any) -> dict[str, Any]:
        return {repr(site): value(each) for site, each in profiles.items() if value(each)}

    ours, (height, width) = "the coordinator", settings.dataset.size
    versions = {ours: fednas.__version__} | of_sites(lambda each: each.version or "none")
    require_one("versions of FedNAS", versions, "Install the same one everywhere.")
    require_one(
        "images' channels", of_sites(lambda each: str(each.shape[0])), "Convert them to one kind."
    )
    sizes = {ours: (height, width)} | of_sites(lambda each: each.shape[1:])
    require_one("image sizes", sizes, "Give dataset.image_size to `fednas serve` alone.")
    scales = of_sites(lambda each: (found := _decoding(each)) and (found.window or found.scale))
    require_one("intensity windows", scales, "Give `fednas serve` one dataset.window=[LOW,HIGH].")
    if not all(0 < each.shape[0] <= 1024 for each in profiles.values()):
        raise FedNASError("A site's images have no channels, or over 1,024. Remove that site.")
    if others := {each.torch for each in profiles.values()} - {str(torch.__version__)}:
        log.info("Some sites have torch %s, which may round otherwise.", some_of(sorted(others)))
