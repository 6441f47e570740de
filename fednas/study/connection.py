"""One connection from a site to the coordinator, from its hello until it breaks."""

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
from fednas.study.dialling import DIAL_SECONDS, LINE_ERRORS, Broken, Proxy, SiteClient
from fednas.study.kits import Kit

HEARTBEAT_SECONDS = 2
STALL_SECONDS = 60  # without any reply, after which the line counts as broken

Reply = asyncio.Future[bytes | None]  # None if the connection broke first


class Gone(Exception):
    """The coordinator no longer waits for this envelope's answer."""


class Connection:
    """Sends requests, and hands out their replies. Many requests can be under way at once."""

    def __init__(self, kit: Kit, proxy: Proxy | None) -> None:
        self.max_window = 0  # the bytes that the coordinator lets this site have in flight
        self._kit = kit
        self._client = SiteClient(proxy)
        # It is new each time, so that no reply reaches a later connection.
        self._inbox = f"in.{kit.user}.{secrets.token_hex(6)}"
        self._numbers = itertools.count()
        self._replies: dict[str, Reply] = {}  # that are awaited, by subject
        self._last_reply_at = time.monotonic()
        self._heartbeat: asyncio.Task[None] | None = None
        self._end: Exception | None = None  # what has ended it

    @property
    def is_open(self) -> bool:
        return self._end is None

    async def open(self, context: ssl.SSLContext, process_id: bytes) -> None:
        """Dial and say hello. Raise one of LINE_ERRORS if another try may succeed."""
        async with asyncio.timeout(DIAL_SECONDS):
            await self._client.connect(
                f"wss://{self._kit.address}",
                tls=context,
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
            # A coordinator of any version logs this word, and so sends its operator to this log.
            await self._client.publish(f"up.{self._kit.user}.trouble", b"refusal", self._inbox)
            await self._client.flush()
            raise FedNASError(
                f"The coordinator has another version of FedNAS than this site, which has "
                f"{fednas.__version__}. Install the same version everywhere."
            )
        self.max_window = int(greeting)
        self._heartbeat = asyncio.create_task(self._beat())

    async def close(self) -> None:
        self._break(Broken("this site has hung up"))
        if self._heartbeat:
            self._heartbeat.cancel()
        with suppress(*LINE_ERRORS):  # it is of no more use either way
            await asyncio.wait_for(self._client.abort(), 2)

    async def send(self, verb: str, request: bytes) -> Reply:
        """Send a request without waiting. Give its reply to `receive`."""
        reply: Reply = asyncio.get_running_loop().create_future()
        if not self.is_open:
            reply.set_result(None)
            return reply
        subject = f"{self._inbox}.{next(self._numbers)}"
        self._replies[subject] = reply
        try:
            await self._client.publish(f"up.{self._kit.user}.{PROTOCOL}-{verb}", request, subject)
        except LINE_ERRORS as error:
            await self._on_error(error)
        return reply

    async def receive(self, reply: Reply) -> bytes:
        """Wait for a reply. Raise Gone or Broken if there is none."""
        content = await self._wait_for(reply)
        if content == GONE:
            raise Gone
        return content

    async def request(self, verb: str, request: bytes) -> bytes:
        return await self.receive(await self.send(verb, request))

    async def _wait_for(self, reply: Reply) -> bytes:
        content = await reply
        if content is None:
            assert self._end is not None
            raise self._end
        return content

    async def _beat(self) -> None:
        """Show the coordinator that this site is there, and notice a line that has gone silent."""
        while self.is_open:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if time.monotonic() - self._last_reply_at > STALL_SECONDS:
                self._break(Broken(f"nothing has arrived for {STALL_SECONDS} seconds"))
            await self.send("alive", b"")

    async def _on_message(self, message: Msg) -> None:
        self._last_reply_at = time.monotonic()
        if message.reply:  # the coordinator asks whether this process still runs
            await message.respond(b"")
        elif message.headers or message.data == STRANGER:
            # Only the server sends headers, to say that no coordinator is connected to it.
            self._break(Broken("the coordinator was away"))
        elif (reply := self._replies.pop(message.subject, None)) and not reply.done():
            reply.set_result(message.data)

    async def _on_error(self, error: Exception) -> None:
        is_of_line = isinstance(error, LINE_ERRORS)
        self._break(Broken("the other end has hung up") if is_of_line else error)

    async def _on_closed(self) -> None:
        self._break(Broken("the other end has hung up"))

    def _break(self, cause: Exception) -> None:
        if self._end is None:
            self._end = cause
        for reply in self._replies.values():
            if not reply.done():
                reply.set_result(None)
        self._replies.clear()
