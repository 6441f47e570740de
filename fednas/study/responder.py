"""The coordinator's end of the line: it keeps nats-server up, and replies to sites' requests.

All of it runs on the network's thread.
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

CHECK_SECONDS = 0.5  # between looks at the server and the enrolment
CONNECT_SECONDS = 30
PROBE_SECONDS = 15
# Requests of one site that may wait for their turn, so that a flood delays no other site.
MAX_QUEUED_BYTES, MAX_QUEUED_REQUESTS = 4 * MAX_WINDOW_BYTES, 256

log = logging.getLogger(__name__)
# Python 3.11 remarks on this whenever a connection ends that nats-py has upgraded to TLS.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received" not in record.getMessage())


@dataclass
class Caller:
    """The one `fednas join` that is served with a kit."""

    process_id: bytes
    inbox: str  # which the replies on its present connection go to
    poll: Msg | None = None  # that waits for an envelope


class Responder:
    """Serves the mailboxes to the enrolled sites.

    Attributes:
        mailboxes: By site.
        failure: Gets the error that ends the study, such as a full disk.
    """

    def __init__(self, kits: Path) -> None:
        self.enrolment = Enrolment.of(kits)
        self.mailboxes = {site: Mailbox(site) for site in self.enrolment.users}
        self.failure: Future[None] = Future()
        self._kits = kits
        self._server = NatsServer(kits)
        self._client = Client()
        self._callers: dict[str, Caller] = {}  # by user
        self._upkeep: asyncio.Task[None] | None = None
        self._warned: set[str] = set()
        self._members: frozenset[str] | None = None  # of the study, once that is settled
        self._to_outsiders = ""

    def mailbox(self, site: str) -> Mailbox:
        return self.mailboxes.setdefault(site, Mailbox(site))

    async def open(self) -> None:
        await self._start_server()
        self._upkeep = asyncio.create_task(self._keep_up())

    async def close(self) -> None:
        if self._upkeep:
            self._upkeep.cancel()
            await asyncio.wait([self._upkeep])
        try:
            with suppress(OSError, nats.errors.Error):  # the server has gone first
                if self._client.is_connected:
                    await self._client.flush(timeout=5)  # so that the last replies leave
                await asyncio.wait_for(self._client.close(), 2)
        finally:
            self._server.stop()

    async def answer_poll(self, mailbox: Mailbox) -> None:
        """Send a site its next envelope, if it has one and is waiting for it."""
        caller = self._callers.get(self.enrolment.users.get(mailbox.site, ""))
        if caller and caller.poll and (reply := self._poll(mailbox, caller.poll.data)):
            poll, caller.poll = caller.poll, None
            await self._reply(poll, reply)

    async def turn_away_all_but(self, members: frozenset[str], reason: str) -> None:
        """Answer every poll of another site with a farewell that gives that reason."""
        self._members, self._to_outsiders = members, reason
        for site in self.enrolment.users.keys() - members:
            await self.answer_poll(self.mailbox(site))

    def _poll(self, mailbox: Mailbox, request: bytes) -> bytes | None:
        if self._members is None or mailbox.site in self._members:
            return mailbox.serve("poll", request)
        self._warn_once(f"Site {mailbox.site!r} has called, but the study began without it.")
        return _farewell(self._to_outsiders)

    async def _on_request(self, site: str, user: str, request: Msg) -> None:
        # The server does not check where a reply goes, which may be another site's inbox.
        if not request.reply.startswith(f"in.{user}.") or self.enrolment.users.get(site) != user:
            return
        try:
            if reply := await self._serve(self.mailbox(site), user, request):
                await self._reply(request, reply)
        except Exception as error:  # which nats-py would treat like an error of the line
            self._fail(error)

    async def _serve(self, mailbox: Mailbox, user: str, request: Msg) -> bytes | None:
        protocol, _, verb = request.subject.rpartition(".")[2].partition("-")
        if protocol != PROTOCOL:
            return self._turn_away(mailbox.site)
        inbox = request.reply.rpartition(".")[0]
        if verb == "hello":
            return await self._greet(mailbox, user, Caller(request.data, inbox))
        caller = self._callers.get(user)
        if caller is None or caller.inbox != inbox:
            return STRANGER
        mailbox.last_alive = time.monotonic()
        if verb == "alive":
            return OK
        mailbox.last_request = time.monotonic()
        if verb != "poll":
            return mailbox.serve(verb, request.data)
        reply = self._poll(mailbox, request.data)
        caller.poll = request if reply is None else None
        return reply

    async def _greet(self, mailbox: Mailbox, user: str, caller: Caller) -> bytes:
        previous = self._callers.get(user)
        if previous and previous.process_id != caller.process_id and await self._answers(previous):
            self._warn_once(
                f"A second `fednas join` called with the kit of {mailbox.site!r}, and was turned "
                "away. If that site did not start it, replace the kit."
            )
            return TAKEN
        self._callers[user] = caller
        mailbox.heard = True
        mailbox.last_alive = mailbox.last_request = time.monotonic()
        share = BYTES_IN_FLIGHT // max(1, len(self.enrolment.users))
        return b"%d" % min(share, MAX_WINDOW_BYTES)

    async def _answers(self, caller: Caller) -> bool:
        """Find out whether a process still runs. The server knows at once if it has hung up."""
        try:
            await self._client.request(f"{caller.inbox}.probe", timeout=PROBE_SECONDS)
        except nats.errors.Error:
            return False
        return True

    def _turn_away(self, site: str) -> bytes:
        remedy = f"Install the same version as the coordinator, which has {fednas.__version__}."
        self._warn_once(f"Site {site!r} has another version of FedNAS. {remedy}")
        return _farewell(f"This site has another version of FedNAS. {remedy}")

    async def _reply(self, request: Msg, reply: bytes) -> None:
        with suppress(nats.errors.ConnectionClosedError):  # the site asks again once we are back
            await self._client.publish(request.reply, reply)

    async def _keep_up(self) -> None:
        try:
            while True:
                await asyncio.sleep(CHECK_SECONDS)
                if not self._client.is_connected:
                    await self._recover()
                await self._follow_enrolment()
        except Exception as error:
            self._fail(error)

    async def _recover(self) -> None:
        cause = self._client.last_error
        if await self._connect():
            log.warning("The connection to nats-server broke (%s), and is back.", cause)
        else:
            log.warning("nats-server has stopped, and starts again.")
            await self._start_server()

    async def _follow_enrolment(self) -> None:
        """Apply what `fednas enrol` has changed since the last look."""
        try:
            enrolment = Enrolment.of(self._kits)
        except FedNASError as error:
            self._warn_once(f"{error} The study goes on with the sites that it knows.")
            return
        previous, self.enrolment = self.enrolment, enrolment
        if enrolment == previous:
            return
        if self._server.reload(enrolment):
            await self._subscribe(dict(enrolment.users.items() - previous.users.items()))
        else:
            await self._start_server()

    async def _start_server(self) -> None:
        for holder in (SERVER, COORDINATOR):
            require_valid(self._kits, holder)
        self._server.start(self.enrolment)
        if not await self._connect():
            raise self._server.failure()

    async def _connect(self) -> bool:
        """Connect to the server. Give False if it has ended, or does not answer."""
        context = tls_context(self._kits, COORDINATOR)
        give_up_at = time.monotonic() + CONNECT_SECONDS
        # Their open requests are lost. As strangers, they find that out and ask again.
        self._callers.clear()
        while self._server.running and time.monotonic() < give_up_at:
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
        """Take an error from nats-py. Those of the connection are told when it is mended."""
        if isinstance(error, nats.errors.SlowConsumerError):
            user = error.subject.split(".")[1]
            for site, enrolled_user in self.enrolment.users.items():
                if enrolled_user == user:
                    self._warn_once(f"Site {site!r} floods the coordinator, which drops requests.")
        elif not isinstance(error, OSError | nats.errors.Error):
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if not self.failure.done():
            self.failure.set_exception(error)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)


def _farewell(reason: str) -> bytes:
    """A whole message in one chunk, outside any mailbox."""
    return Chunk.of(Span(b"", 0, MAX_CHUNK_BYTES), OTHER_VERSION_HEADER, reason.encode()).framed()
