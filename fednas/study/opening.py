"""The opening of a study: the coordinator collects the sites' profiles, and settles who takes part.

A profile is a site's description of its data. The first one has its class names and its public key.
The site then gets an assignment (its number, and the classes and keys of all sites), splits its
images, and sends a full profile. Assignments depend on who takes part, so they are made again
whenever a site drops out or turns up. Nothing binds a site before the study begins.
"""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from fednas.data.images import natural_order
from fednas.errors import FedNASError, choose_from
from fednas.federation.channel import Envelope
from fednas.site.messages import Message
from fednas.study.agreement import log_other_torch_versions, require_agreement
from fednas.study.hub import LINGER_SECONDS, Hub, PostedEnvelope, log_missing_sites
from fednas.study.profiles import Membership, malformed_profile_error, parse_profile
from fednas.study.progress import Reminder
from fednas.study.site_configs import SiteConfigs
from fednas.study.wire import DESCRIBE, Assignment, Profile

MAX_PROFILE_BYTES = 2**22
FIRST_CALL_SECONDS = 30  # a site gets this long to connect, however short the deadline is
NO_SITE = "No site is enrolled. Add some with `fednas enrol KITS SITE…`."

log = logging.getLogger(__name__)


@dataclass
class Opening:
    """The procedure that settles which of the enrolled sites take part in a study.

    Attributes:
        hub: Sends messages to the sites, and collects their answers.
        configs: Makes the config that each site receives.
        deadline: The seconds to wait for the other sites, once enough for a study have answered.
            None waits for every enrolled site.
    """

    hub: Hub
    configs: SiteConfigs
    deadline: float | None
    _asked_sites: set[str] = field(default_factory=set)
    _absentees: tuple[str, ...] = ()  # sites that were asked, and gave no profile in time

    def settle_membership(self) -> Membership:
        """Collect profiles until the assignments stop changing, and return who takes part."""
        assignments: dict[str, Assignment] = {}
        while True:
            profiles = self._collect_profiles(assignments)
            self._absentees = tuple(sorted(self._asked_sites - profiles.keys(), key=natural_order))
            require_agreement(profiles, self.configs.settings)
            proposed = self.configs.propose_assignments(profiles, self._absentees)
            if proposed == assignments:
                break
            assignments = proposed
        for site, profile in profiles.items():
            if not profile.counts:
                raise malformed_profile_error(site)
        log_other_torch_versions(profiles)
        if self._absentees:
            log.warning("The study begins without %s.", choose_from(self._absentees))
        return Membership(
            study_id=self.configs.study_id,
            sites=profiles,
            absentees=self._absentees,
            terms_sha256=self.configs.sha256,
        )

    def _collect_profiles(self, assignments: Mapping[str, Assignment]) -> dict[str, Profile]:
        """Ask every enrolled site for its profile, also one that is enrolled during the wait.

        Args:
            assignments: What to propose to each site, by name. A new site has none yet.

        Returns:
            The profiles that came in time, by the sites' names.
        """
        requests: dict[str, PostedEnvelope] = {}
        answers: dict[str, Profile] = {}
        enough_since = None
        reminder = Reminder()
        try:
            while True:
                enrolled = sorted(self.hub.enrolment.users, key=natural_order)
                if not enrolled:
                    raise FedNASError(NO_SITE)
                for site in enrolled:
                    if site not in requests:
                        requests[site] = self._request_profile(site, assignments.get(site))
                    pending = requests[site].pending
                    if site not in answers and pending.is_settled:
                        answers[site] = parse_profile(site, pending.read_answer().header)

                profiles = {site: answers[site] for site in enrolled if site in answers}
                unanswered = [requests[site] for site in enrolled if site not in answers]
                if not self._are_enough(profiles):
                    enough_since = None
                elif enough_since is None:
                    enough_since = time.monotonic()
                if all(self._is_late(request, enough_since) for request in unanswered):
                    return profiles
                if reminder.is_due():
                    self._explain_wait(unanswered, has_enough=enough_since is not None)
                self.hub.wait_briefly(unanswered)
        finally:
            self.hub.withdraw(list(requests.values()))

    def _explain_wait(self, unanswered: list[PostedEnvelope], has_enough: bool) -> None:
        """Log which sites the study waits for, and how it could begin without them.

        Args:
            unanswered: The requests for a profile that have no answer yet.
            has_enough: Whether the sites that have answered are enough for a study.
        """
        log_missing_sites(unanswered)
        if all(request.mailbox.is_connected for request in unanswered):
            return
        if has_enough and self.deadline is None:
            log.info("`fednas enrol KITS --remove SITE` lets the study begin without a site.")
        elif not has_enough and self.deadline is not None:
            log.info("--deadline does not count yet, as too few sites for a study have answered.")

    def _request_profile(self, site: str, assignment: Assignment | None) -> PostedEnvelope:
        """Give the named site its config with that assignment, and ask it to describe its data."""
        self._asked_sites.add(site)
        self.hub.mailbox(site).config_json = self.configs.json_for(assignment)
        envelope = Envelope(0, Message(DESCRIBE, b""), MAX_PROFILE_BYTES)
        (request,) = self.hub.post([site], [envelope])
        return request

    def _are_enough(self, profiles: Mapping[str, Profile]) -> bool:
        """Tell whether enough of these sites, given by name, would train for the study to run.

        With fewer, a deadline would only end the study.
        """
        settings = self.configs.settings
        held_out = settings.unseen_clients if isinstance(settings.unseen_clients, tuple) else ()
        training_sites = [
            site for site in profiles if not profiles[site].only_tests and site not in held_out
        ]
        needed = max(2 if settings.secure_aggregation else 1, settings.clients_per_round or 1)
        if settings.unseen_clients and not held_out:  # a share holds out at least one site
            needed += 1
        return len(training_sites) >= needed

    def _is_late(self, request: PostedEnvelope, enough_since: float | None) -> bool:
        """Tell whether to stop waiting for a site's profile.

        Args:
            request: The unanswered request to that site.
            enough_since: The `time.monotonic()` at which enough other sites for a study had
                answered, or None if they have not yet.
        """
        if self.deadline is None or enough_since is None:
            return False
        mailbox = request.mailbox
        if mailbox.site in self._absentees:  # it missed the deadline of an earlier request
            return True
        waited = time.monotonic() - enough_since
        if mailbox.is_connected:  # it is reading its images, or its operator is reading the study
            return waited > max(self.deadline, LINGER_SECONDS)
        if mailbox.has_connected:
            return waited > self.deadline
        return waited > max(self.deadline, FIRST_CALL_SECONDS)
