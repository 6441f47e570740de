"""A site's link to the coordinator. It only dials out, and dials again whenever it is cut.

The site fetches envelopes (messages for it, each a JSON header and a binary payload), and uploads
its answers. Both move in chunks, and a window limits the bytes in flight. A poll is a request for
the next envelope. The site's kit is the folder with its certificate and the coordinator's address.
"""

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
from fednas.study.chunks import TAG_BYTES, Span, config_id
from fednas.study.connection import Connection, Reply, Withdrawn
from fednas.study.dialling import NETWORK_ERRORS, ConnectionBroken, Proxy, explain_failure
from fednas.study.kits import Kit
from fednas.study.transfers import MIN_WINDOW_BYTES, Download, SendWindow, Transfer, Upload
from fednas.study.wire import UNREADABLE_MESSAGE

__all__ = ["Link", "Unreachable", "Withdrawn"]

REDIAL_SECONDS = 1
REPORT_SECONDS = 10  # the longest that a site tries to report an error

T = TypeVar("T")

log = logging.getLogger(__name__)


class Unreachable(FedNASError):
    """The coordinator did not answer in the time that the site was to wait for it."""


class _InFlight(NamedTuple):
    """A request for one chunk, whose reply has not been read yet."""

    reply: Reply
    end: int  # the position in the message at which its chunk ends
    backlog: int  # the bytes in flight when it was sent, its own included
    sent_at: float  # by time.monotonic()


class Link:
    """Fetches a site's envelopes and sends its answers. Its coroutines share one event loop."""

    def __init__(self, folder: Path, patience: float | None) -> None:
        """Read a site's kit, without dialling yet.

        Args:
            folder: The site's kit.
            patience: The seconds to wait for the first connection, or None for no limit. Later
                connections are waited for without a limit.
        """
        self.kit = Kit.of(folder)
        self._tls = tls_context(folder, SITE)
        self._proxy = Proxy.for_address(self.kit.address)
        self._patience = patience
        self._process_id = secrets.token_bytes(8)
        self._connection: Connection | None = None
        self._connecting = asyncio.Lock()
        self._is_closed = False
        # Many lines are faster in one direction.
        self._down_window = SendWindow()
        self._up_window = SendWindow()
        self._early_poll: Reply | None = None  # a poll that was sent right behind an answer

    async def connect(self) -> Connection:
        """Return the open connection, after dialling for as long as that takes."""
        async with self._connecting:
            if self._connection is None or not self._connection.is_open:
                await self._dial_until_connected()
            assert self._connection is not None
            return self._connection

    async def next_envelope(self) -> tuple[bytes, bytes, bytes]:
        """Wait for the next envelope, and return its id, header and payload."""
        while True:
            with suppress(Withdrawn):  # it was withdrawn on its way here
                download = await self._retry(self._poll)
                await self._retry(partial(self._finish_transfer, download))
                return download.id, *download.header_and_payload()

    async def fetch_config(self, id: bytes) -> bytes:
        """Fetch the study's config, as JSON, that applies to the envelope with that id.

        Raises Withdrawn if the coordinator has changed the config since.
        """

        async def fetch_first_chunk(connection: Connection) -> Download:
            """Request the start of the config, and return the download that it begins."""
            span = Span(config_id(id[:TAG_BYTES]), 0, self._down_window.nbytes)
            return Download(await connection.request("get", span.to_bytes()))

        download = await self._retry(fetch_first_chunk)
        await self._retry(partial(self._finish_transfer, download))
        return download.header_and_payload()[0]

    async def answer(self, id: bytes, header: bytes, payload: bytes) -> None:
        """Upload the answer, a header and a payload, to the envelope with that id.

        Raises Withdrawn if the coordinator no longer waits for it.
        """
        await self._retry(partial(self._finish_transfer, Upload(id, header, payload)))

    async def report(self, trouble: bytes) -> None:
        """Send the coordinator one word on an error, if it can be reached within REPORT_SECONDS."""
        with suppress(Withdrawn, TimeoutError):
            async with asyncio.timeout(REPORT_SECONDS):
                await self._retry(lambda connection: connection.request("trouble", trouble))

    async def close(self) -> None:
        """Hang up, and dial no more."""
        self._is_closed = True
        if self._connection:
            await self._connection.close()

    async def _retry(self, step: Callable[[Connection], Awaitable[T]]) -> T:
        """Return `step(connection)`, tried again on a new connection each time that one breaks."""
        while True:
            connection = await self.connect()
            try:
                return await step(connection)
            except ConnectionBroken as cause:
                if not self._is_closed:
                    log.info("The connection to %s broke: %s.", self.kit.address, cause)
                # The line may have broken because it has become slow.
                self._down_window.limit_to(MIN_WINDOW_BYTES)
                self._up_window.limit_to(MIN_WINDOW_BYTES)
            except ValueError as error:
                raise FedNASError(UNREADABLE_MESSAGE) from error

    async def _poll(self, connection: Connection) -> Download:
        """Wait for the first chunk of the next envelope, and return the download that it begins."""
        reply = self._early_poll
        if reply is None:
            reply = await self._send_poll(connection)
        self._early_poll = None
        return Download(await connection.receive(reply))

    async def _send_poll(self, connection: Connection) -> Reply:
        """Ask for the next envelope's first chunk, and return the future of the reply."""
        return await connection.send("poll", b"%d" % self._down_window.nbytes)

    async def _finish_transfer(self, transfer: Transfer, connection: Connection) -> None:
        """Download or upload the rest of a message, with a window's worth of chunks in flight."""
        is_upload = isinstance(transfer, Upload)
        window = self._up_window if is_upload else self._down_window
        in_flight: deque[_InFlight] = deque()
        offset = transfer.position
        while not transfer.is_complete:
            window.limit_to(connection.max_window_bytes)
            end = min(offset + window.chunk_bytes, transfer.size)
            backlog = end - transfer.position
            if not in_flight or (offset < end and backlog <= window.nbytes):
                sent_at = time.monotonic()
                request = transfer.make_request(offset, end - offset)
                reply = await connection.send(transfer.VERB, request)
                in_flight.append(_InFlight(reply, end, backlog, sent_at))
                offset = end
                if is_upload and end == transfer.size:
                    # Right behind the answer, which saves a round trip in every exchange.
                    self._early_poll = await self._send_poll(connection)
                continue

            oldest = in_flight.popleft()
            transfer.take_reply(await connection.receive(oldest.reply))
            window.adapt(oldest.backlog, time.monotonic() - oldest.sent_at)
            transfer.log_progress()
            # The coordinator may have more of an upload, from before a restart, or less.
            if transfer.position < oldest.end:
                in_flight.clear()
                offset = transfer.position
            else:
                offset = max(offset, transfer.position)

    async def _dial_until_connected(self) -> None:
        """Dial until a connection opens, and log each new cause of failure.

        Raises Unreachable if the first connection takes longer than the site was to wait.
        """
        started = time.monotonic()
        last_cause = ""
        while True:
            if self._connection:
                await self._connection.close()
            if self._is_closed:
                raise Withdrawn
            self._early_poll = None
            self._connection = Connection(self.kit, self._proxy)
            try:
                await self._connection.open(self._tls, self._process_id)
                break
            except NETWORK_ERRORS as error:
                await self._connection.close()
                cause = explain_failure(error, self.kit.address, self._proxy)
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
