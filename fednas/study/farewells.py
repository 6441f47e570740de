"""The coordinator's last word to each site: nothing, or why that site has no model."""

from collections.abc import Mapping
from typing import Any

from fednas.errors import FedNASError
from fednas.federation.channel import Envelope
from fednas.running.conclusions import NO_COMMON_MODEL, WITHOUT_MODEL
from fednas.site.messages import Message
from fednas.study.agreement import Disagreement
from fednas.study.hub import Hub
from fednas.study.wire import FAREWELL

FAREWELL_SECONDS = 10  # for a site that is not connected
ANSWER_BYTES = 1024

TOO_LATE = (
    "This study began without this site, and its sites are settled. Ask the coordinator to "
    "include it in the next study."
)
MODEL_OWED = (
    "The study has ended while this site was away. Ask the coordinator to repeat its `fednas "
    "serve`, and run this command again. This site is then scored, and gets its model."
)
FAILED = "The study has ended without a model. The coordinator's log says why."
UNSERVED = f"This site has only test images, and gets no model. {NO_COMMON_MODEL}"


def after_study(hub: Hub, results: Mapping[str, Any]) -> None:
    """Let the sites end. One that is not there finds out when it cannot connect."""
    reasons = {client["id"]: _reason(client, results) for client in results["clients"]}
    hub.turn_away_all_but(reasons, TOO_LATE)
    _say(hub, reasons)


def after_failure(hub: Hub, error: FedNASError) -> None:
    """Let the sites of a study that could not begin end. They hear no path of this machine."""
    cause = str(error) if isinstance(error, Disagreement) else "its log says why."
    _say(hub, dict.fromkeys(hub.enrolment.users, f"The coordinator gave up: {cause}"))


def _reason(client: Mapping[str, Any], results: Mapping[str, Any]) -> str:
    if results["selected_round"] is None:
        return FAILED
    if client.get("unserved"):
        return UNSERVED
    return MODEL_OWED if client["id"] in results.get(WITHOUT_MODEL, ()) else ""


def _say(hub: Hub, reasons: Mapping[str, str]) -> None:
    envelopes = (
        Envelope(index, Message(FAREWELL, reason.encode()), ANSWER_BYTES)
        for index, reason in enumerate(reasons.values())
    )
    list(hub.exchange(list(reasons), envelopes, FAREWELL_SECONDS, linger=True))
