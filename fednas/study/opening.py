"""A study's opening: the coordinator asks the sites to describe their data, until all agree.

A site first names its classes and its public key. It is then given a place, splits its images under
the study's classes, and describes them again. The places depend on who takes part, so they are
given anew whenever a site drops out or turns up. Nothing binds a site before the study begins.
"""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from fednas.data.images import natural_order
from fednas.errors import FedNASError, choose_from
from fednas.federation.channel import Envelope
from fednas.site.messages import Message
from fednas.study.agreement import mention_other_torch, require_agreement
from fednas.study.hub import LINGER_SECONDS, Hub, Posted, say_who_is_missing
from fednas.study.profiles import Membership, malformed_profile, parse_profile
from fednas.study.progress import Reminder
from fednas.study.terms import Terms
from fednas.study.wire import DESCRIBE, Assignment, Profile

PROFILE_BYTES = 2**22
CALL_SECONDS = 30  # that a site gets for its first call, however short the deadline
NO_SITE = "No site is enrolled. Add some with `fednas enrol KITS SITE…`."

log = logging.getLogger(__name__)


@dataclass
class Opening:
    """Settles who takes part.

    Attributes:
        deadline: The seconds to wait for the other sites, once enough for a study have answered.
            None waits for every enrolled site.
    """

    hub: Hub
    terms: Terms
    deadline: float | None
    _asked: set[str] = field(default_factory=set)
    _absentees: tuple[str, ...] = ()

    def membership(self) -> Membership:
        """Wait for the sites, and give those that begin the study."""
        places: dict[str, Assignment] = {}
        while True:
            profiles = self._describe(places)
            self._absentees = tuple(sorted(self._asked - profiles.keys(), key=natural_order))
            require_agreement(profiles, self.terms.settings)
            previous, places = places, self.terms.proposed_places(profiles, self._absentees)
            if places == previous:
                break
        for site, profile in profiles.items():
            if not profile.counts:
                raise malformed_profile(site)
        mention_other_torch(profiles)
        if self._absentees:
            log.warning("The study begins without %s.", choose_from(self._absentees))
        return Membership(
            study_id=self.terms.study_id,
            sites=profiles,
            absentees=self._absentees,
            terms_sha256=self.terms.sha256,
        )

    def _describe(self, places: Mapping[str, Assignment]) -> dict[str, Profile]:
        """Ask every enrolled site, also one that is enrolled meanwhile. Give those that answer."""
        posted: dict[str, Posted] = {}
        answers: dict[str, Profile] = {}
        enough_since, reminder = None, Reminder()
        try:
            while True:
                enrolled = sorted(self.hub.enrolment.users, key=natural_order)
                if not enrolled:
                    raise FedNASError(NO_SITE)
                for site in enrolled:
                    if site not in posted:
                        posted[site] = self._ask(site, places.get(site))
                    if site not in answers and posted[site].pending.done.done():
                        answers[site] = parse_profile(site, posted[site].pending.answer().header)

                profiles = {site: answers[site] for site in enrolled if site in answers}
                missing = [posted[site] for site in enrolled if site not in answers]
                if not self._are_enough(profiles):
                    enough_since = None
                elif enough_since is None:
                    enough_since = time.monotonic()
                if all(self._is_late(request, enough_since) for request in missing):
                    return profiles
                if reminder.is_due():
                    self._explain_wait(missing, has_enough=enough_since is not None)
                self.hub.wait_for_any(missing)
        finally:
            self.hub.withdraw(list(posted.values()))

    def _explain_wait(self, missing: list[Posted], has_enough: bool) -> None:
        say_who_is_missing(missing)
        if all(request.mailbox.is_connected for request in missing):
            return
        if has_enough and self.deadline is None:
            log.info("`fednas enrol KITS --remove SITE` lets the study begin without a site.")
        elif not has_enough and self.deadline is not None:
            log.info("--deadline does not count yet, as too few sites for a study have answered.")

    def _ask(self, site: str, place: Assignment | None) -> Posted:
        self._asked.add(site)
        self.hub.mailbox(site).terms = self.terms.written(place)
        (request,) = self.hub.post([site], [Envelope(0, Message(DESCRIBE, b""), PROFILE_BYTES)])
        return request

    def _are_enough(self, profiles: Mapping[str, Profile]) -> bool:
        """With fewer sites that train, a deadline would only end the study."""
        settings = self.terms.settings
        held_out = settings.unseen_clients if isinstance(settings.unseen_clients, tuple) else ()
        training = [x for x in profiles if not profiles[x].only_tests and x not in held_out]
        needed = max(2 if settings.secure_aggregation else 1, settings.clients_per_round or 1)
        if settings.unseen_clients and not held_out:  # a share takes at least one
            needed += 1
        return len(training) >= needed

    def _is_late(self, request: Posted, enough_since: float | None) -> bool:
        if self.deadline is None or enough_since is None:
            return False
        mailbox, waited = request.mailbox, time.monotonic() - enough_since
        if mailbox.site in self._absentees:  # it has had its time
            return True
        if mailbox.is_connected:  # so it reads its images, or its operator reads the study
            return waited > max(self.deadline, LINGER_SECONDS)
        return waited > (self.deadline if mailbox.heard else max(self.deadline, CALL_SECONDS))
