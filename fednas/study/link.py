"""A site's line to the coordinator. It only dials out, and dials again whenever the line breaks."""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from fednas.errors import FedNASError
from fednas.study.certificates import SITE, tls_context
from fednas.study.chunks import TAG_BYTES, Span
from fednas.study.connection import Connection, Gone, Reply
from fednas.study.dialling import LINE_ERRORS, Broken, Proxy, explain
from fednas.study.kits import Kit
from fednas.study.transfers import MIN_WINDOW_BYTES, Download, Transfer, Upload, Window

__all__ = ["Gone", "Link", "Unreachable"]

REDIAL_SECONDS = 1
REPORT_SECONDS = 10

T = TypeVar("T")

log = logging.getLogger(__name__)


class Unreachable(FedNASError):
    """The coordinator did not answer within the site's patience."""


class _InFlight(NamedTuple):
    reply: Reply
    end: int  # of its chunk, in the message
    backlog: int  # the bytes in flight when it was sent, its own included
    sent_at: float


class Link:
    """Fetches a site's envelopes and sends its answers. Its coroutines share one event loop."""

    def __init__(self, folder: Path, patience: float | None) -> None:
        """Read a kit, without dialling yet.

        Args:
            folder: The site's kit.
            patience: The seconds to wait for the first connection, or None for no limit. Later
                connections are waited for without a limit.
        """
        self.kit = Kit.of(folder)
        self._context = tls_context(folder, SITE)
        self._proxy = Proxy.towards(self.kit.address)
        self._patience = patience
        self._process_id = secrets.token_bytes(8)
        self._connection: Connection | None = None
        self._connecting = asyncio.Lock()
        self._is_closed = False
        # Many lines are faster in one direction.
        self._down_window, self._up_window = Window(), Window()
        self._early_poll: Reply | None = None

    async def connect(self) -> Connection:
        """Give the open connection, after dialling for as long as that takes."""
        async with self._connecting:
            if self._connection is None or not self._connection.is_open:
                await self._dial_until_connected()
            assert self._connection is not None
            return self._connection

    async def next_envelope(self) -> tuple[bytes, bytes, bytes]:
        """Wait for the next envelope, and give its id, header and payload."""
        while True:
            with suppress(Gone):  # it was withdrawn on its way here
                download = await self._persist(self._poll)
                await self._persist(partial(self._move, download))
                return download.id, *download.header_and_payload()

    async def terms(self, id: bytes) -> bytes:
        """Fetch the terms under which an envelope was written. Raise Gone if they have changed."""

        async def begin(connection: Connection) -> Download:
            span = Span(id[:TAG_BYTES] * 2, 0, self._down_window.nbytes)
            return Download(await connection.request("get", span.framed()))

        download = await self._persist(begin)
        await self._persist(partial(self._move, download))
        return download.header_and_payload()[0]

    async def answer(self, id: bytes, header: bytes, payload: bytes) -> None:
        """Send the answer to an envelope. Raise Gone if the coordinator no longer waits for it."""
        await self._persist(partial(self._move, Upload(id, header, payload)))

    async def report(self, trouble: bytes) -> None:
        """Tell the coordinator one word of an error, if it can be reached soon."""
        with suppress(Gone, TimeoutError):
            async with asyncio.timeout(REPORT_SECONDS):
                await self._persist(lambda connection: connection.request("trouble", trouble))

    async def close(self) -> None:
        self._is_closed = True
        if self._connection:
            await self._connection.close()

    async def _persist(self, step: Callable[[Connection], Awaitable[T]]) -> T:
        """Run a step, and run it again on a new connection each time that the line breaks."""
        while True:
            connection = await self.connect()
            try:
                return await step(connection)
            except Broken as cause:
                if not self._is_closed:
                    log.info("The connection to %s broke: %s.", self.kit.address, cause)
                # The line may have broken because it has become slow.
                self._down_window.limit_to(MIN_WINDOW_BYTES)
                self._up_window.limit_to(MIN_WINDOW_BYTES)
            except ValueError as error:
                raise FedNASError("The coordinator sent something malformed. Tell it.") from error

    async def _poll(self, connection: Connection) -> Download:
        reply = self._early_poll or await self._send_poll(connection)
        self._early_poll = None
        return Download(await connection.receive(reply))

    async def _send_poll(self, connection: Connection) -> Reply:
        return await connection.send("poll", b"%d" % self._down_window.nbytes)

    async def _move(self, transfer: Transfer, connection: Connection) -> None:
        """Move the rest of a message, with as many chunks in flight as its window allows."""
        is_upload = isinstance(transfer, Upload)
        window = self._up_window if is_upload else self._down_window
        in_flight: deque[_InFlight] = deque()
        offset = transfer.position
        while not transfer.is_complete:
            window.limit_to(connection.max_window)
            end = min(offset + window.chunk_bytes, transfer.size)
            backlog = end - transfer.position
            if not in_flight or (offset < end and backlog <= window.nbytes):
                sent_at = time.monotonic()
                reply = await connection.send(transfer.VERB, transfer.request(offset, end - offset))
                in_flight.append(_InFlight(reply, end, backlog, sent_at))
                offset = end
                if is_upload and end == transfer.size:
                    # Right behind the answer, which saves a round trip in every exchange.
                    self._early_poll = await self._send_poll(connection)
                continue

            oldest = in_flight.popleft()
            transfer.accept(await connection.receive(oldest.reply))
            window.observe(oldest.backlog, time.monotonic() - oldest.sent_at)
            transfer.show_progress()
            # The coordinator may have more of an upload, from before a restart, or less.
            if transfer.position < oldest.end:
                in_flight.clear()
                offset = transfer.position
            else:
                offset = max(offset, transfer.position)

    async def _dial_until_connected(self) -> None:
        started = time.monotonic()
        last_cause = ""
        while True:
            if self._connection:
                await self._connection.close()
            if self._is_closed:
                raise Gone
            self._early_poll = None
            self._connection = Connection(self.kit, self._proxy)
            try:
                await self._connection.open(self._context, self._process_id)
                break
            except LINE_ERRORS as error:
                await self._connection.close()
                cause = explain(error, self.kit.address, self._proxy)
                if self._patience is not None and time.monotonic() - started >= self._patience:
                    raise Unreachable(cause) from error
            except BaseException:
                await self._connection.close()
                raise
            if cause != last_cause:
                log.info("%s Trying again.", cause)
                last_cause = cause
            await asyncio.sleep(REDIAL_SECONDS)
        log.info("Connected to %s as %r.", self.kit.address, self.kit.site)
        self._patience = None
