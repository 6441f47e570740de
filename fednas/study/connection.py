"""One connection from a site to the coordinator, from its hello until it breaks.

The site sends requests through the coordinator's NATS server, and each gets one reply. `chunks.py`
lists their verbs. The site's kit holds the coordinator's address, and the site's user name there.
"""

import asyncio
import itertools
import secrets
import ssl
import time
from contextlib import suppress

from nats.aio.msg import Msg

import fednas
from fednas.errors import FedNASError
from fednas.study.chunks import GONE, PROTOCOL, STRANGER, TAKEN
from fednas.study.dialling import DIAL_SECONDS, NETWORK_ERRORS, ConnectionBroken, Proxy, SiteClient
from fednas.study.kits import Kit

HEARTBEAT_SECONDS = 2
STALL_SECONDS = 60  # after this long without any reply, the connection counts as broken

Reply = asyncio.Future[bytes | None]  # its result is None if the connection broke first


class Withdrawn(Exception):
    """The coordinator has withdrawn the message that this site was fetching or answering."""


class Connection:
    """A connection that sends requests and matches their replies. Many can be under way at once."""

    def __init__(self, kit: Kit, proxy: Proxy | None) -> None:
        """Prepare a connection with a site's kit and any HTTP proxy, without dialling yet."""
        self.max_window_bytes = 0  # the bytes that the coordinator lets this site have in flight
        self._kit = kit
        self._client = SiteClient(proxy)
        # The prefix of the replies' subjects. It is new each time, so that no reply reaches
        # a later connection.
        self._inbox = f"in.{kit.user}.{secrets.token_hex(6)}"
        self._request_numbers = itertools.count()
        self._awaited_replies: dict[str, Reply] = {}  # by their NATS subjects
        self._last_reply_at = time.monotonic()
        self._heartbeat: asyncio.Task[None] | None = None
        self._cause_of_end: Exception | None = None

    @property
    def is_open(self) -> bool:
        """Whether the connection has neither broken nor been closed."""
        return self._cause_of_end is None

    async def open(self, tls: ssl.SSLContext, process_id: bytes) -> None:
        """Dial, say hello, and start the heartbeat.

        Raises one of NETWORK_ERRORS if another try may succeed, and FedNASError if not.

        Args:
            tls: The TLS settings, with the site's certificate.
            process_id: Random bytes by which the coordinator tells a reconnection from a second
                `fednas join` with the same kit.
        """
        async with asyncio.timeout(DIAL_SECONDS):
            await self._client.connect(
                f"wss://{self._kit.address}",
                tls=tls,
                allow_reconnect=False,
                connect_timeout=DIAL_SECONDS,
                error_cb=self._on_error,
                closed_cb=self._on_closed,
            )
        await self._client.subscribe(f"{self._inbox}.*", cb=self._on_message)
        async with asyncio.timeout(DIAL_SECONDS):
            greeting = await self._wait_for(await self.send("hello", process_id))
        if greeting == TAKEN:
            raise FedNASError(
                f"Another `fednas join` is connected with the kit of {self._kit.site!r}. End that "
                "one first. If you did not start it, ask the coordinator to replace the kit."
            )
        if not greeting.isdigit():
            # A coordinator of any version logs this word, and points its operator to this site.
            await self._client.publish(f"up.{self._kit.user}.trouble", b"refusal", self._inbox)
            await self._client.flush()
            raise FedNASError(
                f"The coordinator has another version of FedNAS than this site, which has "
                f"{fednas.__version__}. Install the same version everywhere."
            )
        self.max_window_bytes = int(greeting)
        self._heartbeat = asyncio.create_task(self._send_heartbeats())

    async def close(self) -> None:
        """Hang up, and end every wait for a reply."""
        self._mark_broken(ConnectionBroken("this site has hung up"))
        if self._heartbeat:
            self._heartbeat.cancel()
        with suppress(*NETWORK_ERRORS):  # it is of no more use either way
            await asyncio.wait_for(self._client.abort(), 2)

    async def send(self, verb: str, request: bytes) -> Reply:
        """Send a request of that kind and content, and return a future to pass to `receive`."""
        reply: Reply = asyncio.get_running_loop().create_future()
        if not self.is_open:
            reply.set_result(None)
            return reply
        subject = f"{self._inbox}.{next(self._request_numbers)}"
        self._awaited_replies[subject] = reply
        try:
            await self._client.publish(f"up.{self._kit.user}.{PROTOCOL}-{verb}", request, subject)
        except NETWORK_ERRORS as error:
            await self._on_error(error)
        return reply

    async def receive(self, reply: Reply) -> bytes:
        """Wait for the reply to a request that `send` has sent, and return its content.

        Raises Withdrawn if the coordinator has withdrawn the message that the request is about, and
        ConnectionBroken if the connection broke.
        """
        content = await self._wait_for(reply)
        if content == GONE:
            raise Withdrawn
        return content

    async def request(self, verb: str, request: bytes) -> bytes:
        """Send a request of that kind and content, and wait for its reply."""
        return await self.receive(await self.send(verb, request))

    async def _wait_for(self, reply: Reply) -> bytes:
        """Return a reply's content once it comes, or raise the error that ended the connection."""
        content = await reply
        if content is None:
            assert self._cause_of_end is not None
            raise self._cause_of_end
        return content

    async def _send_heartbeats(self) -> None:
        """Keep telling the coordinator that this site is there, and notice if no replies come."""
        while self.is_open:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if time.monotonic() - self._last_reply_at > STALL_SECONDS:
                self._mark_broken(
                    ConnectionBroken(f"nothing has arrived for {STALL_SECONDS} seconds")
                )
            await self.send("alive", b"")

    async def _on_message(self, message: Msg) -> None:
        """Hand a NATS message from the coordinator to the request that waits for it."""
        self._last_reply_at = time.monotonic()
        if message.reply:  # the coordinator asks whether this process still runs
            await message.respond(b"")
        elif message.headers or message.data == STRANGER:
            # Only the server sends headers, to say that no coordinator is connected to it.
            self._mark_broken(ConnectionBroken("the coordinator was away"))
        elif (reply := self._awaited_replies.pop(message.subject, None)) and not reply.done():
            reply.set_result(message.data)

    async def _on_error(self, error: Exception) -> None:
        """End the connection on an error from nats-py. A network error leads to a new dial."""
        if isinstance(error, NETWORK_ERRORS):
            self._mark_broken(ConnectionBroken("the other end has hung up"))
        else:
            self._mark_broken(error)

    async def _on_closed(self) -> None:
        """End the connection, since nats-py reports that it has closed."""
        self._mark_broken(ConnectionBroken("the other end has hung up"))

    def _mark_broken(self, cause: Exception) -> None:
        """Record the first error that ended the connection, and wake all who wait for a reply."""
        if self._cause_of_end is None:
            self._cause_of_end = cause
        for reply in self._awaited_replies.values():
            if not reply.done():
                reply.set_result(None)
        self._awaited_replies.clear()
