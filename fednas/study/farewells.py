"""Farewells: the coordinator's last message to each site, after which `fednas join` ends.

A farewell is empty if the site has its model. Otherwise it holds the reason why not, which the
site prints as an error. The `Hub` sends messages to the sites.
"""

from collections.abc import Mapping
from typing import Any

from fednas.errors import FedNASError
from fednas.federation.channel import Envelope
from fednas.running.conclusions import WITHOUT_MODEL
from fednas.running.run_warnings import NO_COMMON_MODEL
from fednas.site.messages import Message
from fednas.study.agreement import Disagreement
from fednas.study.hub import Hub
from fednas.study.wire import FAREWELL

FAREWELL_SECONDS = 10  # the wait for a site that is not connected
MAX_ANSWER_BYTES = 1024

TOO_LATE = (
    "This study began without this site, and no site can be added to it now. Ask the coordinator "
    "to include this site in the next study."
)
MISSED_THE_END = (
    "The study has ended while this site was away. Ask the coordinator to repeat its `fednas "
    "serve`, and run this command again. This site is then scored, and gets its model."
)
FAILED = "The study has ended without a model. The coordinator's log says why."
ONLY_TESTS = f"This site has only test images, and gets no model. {NO_COMMON_MODEL}"


def send_after_study(hub: Hub, results: Mapping[str, Any]) -> None:
    """Send each site its farewell, given the content of the finished study's results.json.

    A site that is away finds out when it cannot connect.
    """
    reasons = {client["id"]: _why_no_model(client, results) for client in results["clients"]}
    hub.turn_away_all_but(reasons, TOO_LATE)
    _send(hub, reasons)


def send_after_failure(hub: Hub, error: FedNASError) -> None:
    """Tell all enrolled sites that an error kept the study from beginning.

    Only a disagreement between sites is quoted. Other errors may name paths of this machine.
    """
    cause = str(error) if isinstance(error, Disagreement) else "Its log says why."
    reason = f"The coordinator could not begin the study. {cause}"
    _send(hub, dict.fromkeys(hub.enrolment.users, reason))


def _why_no_model(client: Mapping[str, Any], results: Mapping[str, Any]) -> str:
    """Return the reason why a site has no model, or "" if it has one.

    Args:
        client: The site's entry under `clients` in the results.
        results: The content of results.json.
    """
    if results["selected_round"] is None:
        return FAILED
    if client.get("unserved"):
        return ONLY_TESTS
    return MISSED_THE_END if client["id"] in results.get(WITHOUT_MODEL, ()) else ""


def _send(hub: Hub, reason_by_site: Mapping[str, str]) -> None:
    """Send each named site a farewell with its reason, and wait until those that are there hear."""
    envelopes = (
        Envelope(index, Message(FAREWELL, reason.encode()), MAX_ANSWER_BYTES)
        for index, reason in enumerate(reason_by_site.values())
    )
    list(hub.exchange(list(reason_by_site), envelopes, FAREWELL_SECONDS, linger=True))
