"""The coordinator's network side: it keeps nats-server running, and replies to the sites' requests.

All of it runs on a background thread. `chunks.py` lists the requests. Each site has a name, a
random user name at the server, and a mailbox with the envelopes (messages) that wait for it. A
poll is a site's request for its next envelope, and is answered only once there is one.
"""

import asyncio
import logging
import ssl
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import nats
from nats.aio.client import Client
from nats.aio.msg import Msg

import fednas
from fednas.errors import FedNASError
from fednas.study.certificates import COORDINATOR, SERVER, require_valid, tls_context
from fednas.study.chunks import (
    MAX_CHUNK_BYTES,
    MAX_WINDOW_BYTES,
    OK,
    OTHER_VERSION_HEADER,
    PROTOCOL,
    STRANGER,
    TAKEN,
    Chunk,
    Span,
)
from fednas.study.kits import Enrolment, host_of
from fednas.study.mailbox import Mailbox
from fednas.study.server import BYTES_IN_FLIGHT, PROBE_INBOX, NatsServer

CHECK_SECONDS = 0.5  # between checks of the server and of the list of sites
CONNECT_SECONDS = 30
PROBE_SECONDS = 15  # the wait for a site's process to confirm that it still runs
# Requests of one site that may wait for their turn, so that a flood delays no other site.
MAX_QUEUED_BYTES = 4 * MAX_WINDOW_BYTES
MAX_QUEUED_REQUESTS = 256

log = logging.getLogger(__name__)
# Python 3.11 remarks on this whenever a connection ends that nats-py has upgraded to TLS.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received" not in record.getMessage())


@dataclass
class Caller:
    """The one `fednas join` process that is being served for a site."""

    process_id: bytes  # random, and the same over all its reconnections
    inbox: str  # the prefix of the NATS subjects that its replies go to
    poll: Msg | None = None  # its poll that is waiting for an envelope, if any


class Responder:
    """Runs the message server, and serves each enrolled site from its mailbox.

    Attributes:
        enrolment: The list of the sites that may connect, as it was last read.
        mailboxes: The mailboxes, by their sites' names.
        failure: Gets the error that ends the study, such as a full disk.
    """

    def __init__(self, kits: Path) -> None:
        """Read the list of sites from the folder that `fednas enrol` wrote. Nothing starts yet."""
        self.enrolment = Enrolment.of(kits)
        self.mailboxes = {site: Mailbox(site) for site in self.enrolment.users}
        self.failure: Future[None] = Future()
        self._kits = kits
        self._server = NatsServer(kits)
        self._client = Client()
        self._callers: dict[str, Caller] = {}  # by user name
        self._supervision: asyncio.Task[None] | None = None
        self._logged_warnings: set[str] = set()
        self._members: frozenset[str] | None = None  # the sites in the study, once that is settled
        self._reason_for_outsiders = ""

    def mailbox(self, site: str) -> Mailbox:
        """Return the mailbox of the site with that name, which is created if there is none."""
        return self.mailboxes.setdefault(site, Mailbox(site))

    async def open(self) -> None:
        """Start nats-server, connect to it, and begin to watch it and the list of sites."""
        await self._start_server()
        self._supervision = asyncio.create_task(self._supervise())

    async def close(self) -> None:
        """Send the last replies, disconnect, and stop nats-server."""
        if self._supervision:
            self._supervision.cancel()
            await asyncio.wait([self._supervision])
        try:
            with suppress(OSError, nats.errors.Error):  # the server has gone first
                if self._client.is_connected:
                    await self._client.flush(timeout=5)  # so that the last replies leave
                await asyncio.wait_for(self._client.close(), 2)
        finally:
            self._server.stop()

    async def answer_waiting_poll(self, mailbox: Mailbox) -> None:
        """Send the mailbox's site its next envelope, if there is one and the site is polling."""
        caller = self._callers.get(self.enrolment.users.get(mailbox.site, ""))
        if caller is None or caller.poll is None:
            return
        poll = caller.poll
        reply = self._serve_poll(mailbox, poll.data)
        if reply:
            caller.poll = None
            await self._send_reply(poll, reply)

    async def turn_away_all_but(self, members: frozenset[str], reason: str) -> None:
        """From now on, answer the polls of sites outside the study with a message that ends them.

        Args:
            members: The names of the sites that take part.
            reason: The text that the other sites print as they end.
        """
        self._members = members
        self._reason_for_outsiders = reason
        for site in self.enrolment.users.keys() - members:
            await self.answer_waiting_poll(self.mailbox(site))

    def _serve_poll(self, mailbox: Mailbox, request: bytes) -> bytes | None:
        """Return the reply to a poll with that content, or None if the poll has to wait.

        A site outside the study gets the message that turns it away.
        """
        if self._members is None or mailbox.site in self._members:
            return mailbox.serve("poll", request)
        self._warn_once(f"Site {mailbox.site!r} has connected, but the study began without it.")
        return _encode_farewell(self._reason_for_outsiders)

    async def _on_request(self, site: str, user: str, request: Msg) -> None:
        """Serve one NATS request from the site with that name and user name, and send the reply.

        A request is ignored if its certificate has been replaced, or if it wants the reply in
        another site's inbox.
        """
        # The server does not check where a reply goes, which may be another site's inbox.
        if not request.reply.startswith(f"in.{user}.") or self.enrolment.users.get(site) != user:
            return
        try:
            reply = await self._serve(self.mailbox(site), user, request)
            if reply:
                await self._send_reply(request, reply)
        except Exception as error:  # nats-py would treat it like a network error
            self._record_failure(error)

    async def _serve(self, mailbox: Mailbox, user: str, request: Msg) -> bytes | None:
        """Return the reply to a request of any kind, or None for a poll that has to wait.

        Args:
            mailbox: The mailbox of the site that asks.
            user: That site's user name at the server.
            request: The NATS message, whose subject ends in the protocol's version and the verb.
        """
        protocol, _, verb = request.subject.rpartition(".")[2].partition("-")
        if protocol != PROTOCOL:
            return self._refuse_other_version(mailbox.site)
        inbox = request.reply.rpartition(".")[0]
        if verb == "hello":
            return await self._serve_hello(mailbox, user, Caller(request.data, inbox))
        caller = self._callers.get(user)
        if caller is None or caller.inbox != inbox:
            return STRANGER
        mailbox.last_alive = time.monotonic()
        if verb == "alive":
            return OK
        mailbox.last_request = time.monotonic()
        if verb != "poll":
            return mailbox.serve(verb, request.data)
        reply = self._serve_poll(mailbox, request.data)
        caller.poll = request if reply is None else None
        return reply

    async def _serve_hello(self, mailbox: Mailbox, user: str, caller: Caller) -> bytes:
        """Accept a site's new connection, unless another process of that site is still connected.

        Args:
            mailbox: The site's mailbox.
            user: The site's user name at the server.
            caller: The process that has connected.

        Returns:
            The bytes that the site may have in flight, in decimal digits, or TAKEN.
        """
        previous = self._callers.get(user)
        if (
            previous is not None
            and previous.process_id != caller.process_id
            and await self._is_still_running(previous)
        ):
            self._warn_once(
                f"A second `fednas join` called with the kit of {mailbox.site!r}, and was turned "
                "away. If that site did not start it, replace the kit."
            )
            return TAKEN
        self._callers[user] = caller
        mailbox.has_connected = True
        mailbox.last_alive = mailbox.last_request = time.monotonic()
        share = BYTES_IN_FLIGHT // max(1, len(self.enrolment.users))
        return b"%d" % min(share, MAX_WINDOW_BYTES)

    async def _is_still_running(self, caller: Caller) -> bool:
        """Ask a site's process whether it still runs. The server knows at once if it hung up."""
        try:
            await self._client.request(f"{caller.inbox}.probe", timeout=PROBE_SECONDS)
        except nats.errors.Error:
            return False
        return True

    def _refuse_other_version(self, site: str) -> bytes:
        """Log that the named site has another version, and return the reply that tells it so."""
        remedy = f"Install the same version as the coordinator, which has {fednas.__version__}."
        self._warn_once(f"Site {site!r} has another version of FedNAS. {remedy}")
        return _encode_farewell(f"This site has another version of FedNAS. {remedy}")

    async def _send_reply(self, request: Msg, reply: bytes) -> None:
        """Send the reply to a site's request, unless the connection to the server has closed."""
        with suppress(nats.errors.ConnectionClosedError):  # the site asks again once we are back
            await self._client.publish(request.reply, reply)

    async def _supervise(self) -> None:
        """Keep checking the connection to the server and the list of sites, until cancelled."""
        try:
            while True:
                await asyncio.sleep(CHECK_SECONDS)
                if not self._client.is_connected:
                    await self._recover()
                await self._follow_enrolment()
        except Exception as error:
            self._record_failure(error)

    async def _recover(self) -> None:
        """Connect to nats-server again, and restart it if it has stopped."""
        cause = self._client.last_error
        if await self._connect():
            log.warning("The connection to nats-server broke (%s), and is back.", cause)
        else:
            log.warning("nats-server has stopped, and starts again.")
            await self._start_server()

    async def _follow_enrolment(self) -> None:
        """Read the list of sites again, and apply what `fednas enrol` has changed in it."""
        try:
            enrolment = Enrolment.of(self._kits)
        except FedNASError as error:
            self._warn_once(f"{error} The study goes on with the sites that it knows.")
            return
        previous = self.enrolment
        self.enrolment = enrolment
        if enrolment == previous:
            return
        if self._server.reload(enrolment):
            await self._subscribe(dict(enrolment.users.items() - previous.users.items()))
        else:
            await self._start_server()

    async def _start_server(self) -> None:
        """Check the certificates' dates, start or restart nats-server, and connect to it."""
        for holder in (SERVER, COORDINATOR):
            require_valid(self._kits, holder)
        self._server.start(self.enrolment)
        if not await self._connect():
            raise self._server.startup_error()

    async def _connect(self) -> bool:
        """Connect to nats-server, and listen for all sites' requests.

        Returns:
            False if the server has ended, or does not answer in time.
        """
        context = tls_context(self._kits, COORDINATOR)
        give_up_at = time.monotonic() + CONNECT_SECONDS
        # The sites' open requests are lost. They are told STRANGER, and so connect again.
        self._callers.clear()
        while self._server.is_running and time.monotonic() < give_up_at:
            self._client = Client()
            try:
                await self._client.connect(
                    f"tls://127.0.0.1:{self._server.port}",
                    tls=context,
                    tls_hostname=host_of(self.enrolment.address),
                    inbox_prefix=PROBE_INBOX,
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    error_cb=self._on_error,
                )
            except (OSError, nats.errors.Error) as error:
                await self._client.close()
                if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
                    raise FedNASError(
                        f"The certificates in {self._kits} do not belong together "
                        f"({error.reason}). Restore that folder as `fednas enrol` wrote it."
                    ) from error
                await asyncio.sleep(0.05)
            else:
                await self._subscribe(self.enrolment.users)
                return True
        return False

    async def _subscribe(self, users: dict[str, str]) -> None:
        """Listen for the requests of those sites, given as user names by the sites' names."""
        with suppress(nats.errors.Error):  # the next connection subscribes to all
            for site, user in users.items():
                await self._client.subscribe(
                    f"up.{user}.*",
                    cb=partial(self._on_request, site, user),
                    pending_bytes_limit=MAX_QUEUED_BYTES,
                    pending_msgs_limit=MAX_QUEUED_REQUESTS,
                )
            await self._client.flush()

    async def _on_error(self, error: Exception) -> None:
        """Handle an error from nats-py: warn of a flooding site, and end the study on a bug.

        Network errors are left to `_recover`, which logs them once the connection is back.
        """
        if isinstance(error, nats.errors.SlowConsumerError):
            user = error.subject.split(".")[1]
            for site, enrolled_user in self.enrolment.users.items():
                if enrolled_user == user:
                    self._warn_once(f"Site {site!r} sends too many requests, so some are dropped.")
        elif not isinstance(error, OSError | nats.errors.Error):
            self._record_failure(error)

    def _record_failure(self, error: Exception) -> None:
        """Keep the first error that ends the study, for the main thread to raise."""
        if not self.failure.done():
            self.failure.set_exception(error)

    def _warn_once(self, message: str) -> None:
        """Log a warning, unless the same one has been logged before."""
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            log.warning("%s", message)


def _encode_farewell(reason: str) -> bytes:
    """Return, as a single chunk, the message that makes a site print `reason` and end."""
    whole = Span(b"", 0, MAX_CHUNK_BYTES)
    return Chunk.of(whole, OTHER_VERSION_HEADER, reason.encode()).to_bytes()
