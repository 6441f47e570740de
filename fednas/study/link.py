"""A site's line to the coordinator. It only dials out, and dials again whenever the line breaks."""

import asyncio
import logging
import socket
import ssl
import time
import urllib.request
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import nats
from nats.aio.client import Client
from nats.aio.transport import WebSocketTransport

from fednas.errors import FedNASError
from fednas.study.chunks import CHUNK, GONE, TAG_BYTES, Chunk
from fednas.study.kits import SITE, Kit, tls_context

POLL_SECONDS, CONNECT_SECONDS, CHUNK_SECONDS = 10, 20, 120
PING_SECONDS = 20  # three unanswered ones show that a link has gone silent
CHUNKS_AT_ONCE = 8  # which hides the delay of a long line
NOT_YET_VALID, EXPIRED, OTHER_NAMES = 9, 10, (62, 64)  # OpenSSL's numbers

log = logging.getLogger(__name__)


class Gone(Exception):
    """The coordinator no longer waits for this letter's answer."""


class _Client(Client):
    """nats-py would ignore HTTPS_PROXY, and hide why a connection failed."""

    async def _select_next_server(self) -> None:
        self._current_server = server = self._server_pool[0]
        self._transport = transport = WebSocketTransport()
        await transport._client.close()
        bypassed = urllib.request.proxy_bypass(str(server.uri.hostname))
        transport._client = aiohttp.ClientSession(
            proxy=None if bypassed else urllib.request.getproxies().get("https")
        )
        try:
            await transport.connect_tls(server.uri, self.ssl_context, 0, CONNECT_SECONDS)
        except BaseException:
            await transport._client.close()
            raise
        self._transport_encrypted = True


class Link:
    def __init__(self, folder: Path, patience: float | None) -> None:
        """`patience` is the seconds to wait for the first connection. Later ones have no limit."""
        self.kit, self._context, self._patience = (
            Kit.of(folder),
            tls_context(folder, SITE),
            patience,
        )
        self._client: Any = None
        self._connecting = asyncio.Lock()

    async def next_envelope(self) -> tuple[bytes, bytes, bytes]:
        """Its id, header and payload."""
        while True:
            with suppress(Gone):
                first = Chunk.read(await self._request("poll", b"", POLL_SECONDS))
                return first.id, *await self._fetch(first)

    async def terms(self, id: bytes) -> bytes:
        """Those under which that letter was written."""
        first = await self._request("get", Chunk(id[:TAG_BYTES] * 2).framed())
        return (await self._fetch(Chunk.read(first)))[0]

    async def answer(self, id: bytes, header: bytes, payload: bytes) -> None:
        async def put(offset: int) -> bytes:
            return await self._request("put", Chunk.of(id, header, payload, offset).framed())

        await _in_parallel(put, range(0, len(header) + len(payload), CHUNK))

    async def report(self, trouble: bytes) -> None:
        with suppress(Gone, TimeoutError):
            await asyncio.wait_for(self._request("trouble", trouble), POLL_SECONDS)

    async def close(self) -> None:
        if self._client:
            with suppress(Exception):  # it is of no more use either way
                await asyncio.wait_for(self._client.close(), 2)

    async def _fetch(self, first: Chunk) -> tuple[bytes, bytes]:
        async def get(offset: int) -> bytes:
            request = Chunk(first.id, offset=offset).framed()
            return Chunk.read(await self._request("get", request)).data

        whole = b"".join([first.data, *await _in_parallel(get, range(CHUNK, first.size, CHUNK))])
        return whole[: first.header_size], whole[first.header_size :]

    async def _request(self, verb: str, data: bytes, seconds: float = CHUNK_SECONDS) -> bytes:
        """Raises Gone for anything but a reply. Polling again then finds what is wanted now."""
        await self.connect()
        client, subject = self._client, f"up.{self.kit.user}.{verb}"
        request = asyncio.ensure_future(client.request(subject, data, seconds))
        try:
            while client.is_connected and not request.done():  # a broken line ends no request
                await asyncio.wait([request], timeout=0.5)
            answered = request.done() and not (request.cancelled() or request.exception())
            if answered and (reply := request.result().data) != GONE:
                return reply
        finally:
            request.cancel()
        await asyncio.sleep(0.2)
        raise Gone

    async def connect(self) -> None:
        async with self._connecting:
            started, told = time.monotonic(), ""
            while not (self._client and self._client.is_connected):
                await self.close()
                try:
                    await asyncio.wait_for(self._dial(), CONNECT_SECONDS)
                    log.info("Connected to %s as %r.", self.kit.address, self.kit.site)
                    self._patience = None
                except (nats.errors.Error, OSError, aiohttp.ClientError) as error:
                    cause = self._explained(error)
                    if self._patience is not None and time.monotonic() - started > self._patience:
                        raise Unreachable(cause) from error
                    if cause != told:
                        log.info("%s Trying again.", told := cause)
                    await asyncio.sleep(1)

    async def _dial(self) -> None:
        async def quietly(_: Exception) -> None:
            pass

        self._client = _Client()
        await self._client.connect(
            f"wss://{self.kit.address}",
            tls=self._context,
            inbox_prefix=f"in.{self.kit.user}",
            allow_reconnect=False,
            connect_timeout=CONNECT_SECONDS,
            ping_interval=PING_SECONDS,
            max_outstanding_pings=3,
            error_cb=quietly,
        )

    def _explained(self, error: Exception) -> str:
        """Why there is no connection for now. Raises where waiting would not help."""
        address, cause = self.kit.address, getattr(error, "certificate_error", None)
        if isinstance(cause, ssl.SSLCertVerificationError):
            if cause.verify_code in (NOT_YET_VALID, EXPIRED):
                raise FedNASError(
                    f"By this machine's clock, it is {time.strftime('%Y-%m-%d')}, and the study's "
                    "certificates are not valid then. Set the clock, or ask for a new kit."
                )
            whose = (
                "is for another address"
                if cause.verify_code in OTHER_NAMES
                else "is not this study's"
            )
            raise FedNASError(
                f"The certificate of {address} {whose}. Check that this is the study's kit, and "
                "that no firewall opens its TLS."
            )
        if "authorization" in str(error).lower():
            raise FedNASError(
                f"{address} no longer accepts this kit's certificate. Ask for a new kit."
            )
        if isinstance(getattr(error, "os_error", None), socket.gaierror):
            return f"The address {error.host} cannot be looked up. Check it, or set HTTPS_PROXY."  # type: ignore[attr-defined]
        if isinstance(error, aiohttp.ClientHttpProxyError | aiohttp.ClientProxyConnectionError):
            return (
                f"The proxy in HTTPS_PROXY gives no way to {address}. Check it with its operator."
            )
        if isinstance(error, aiohttp.ClientConnectorError | TimeoutError) and not isinstance(
            error, aiohttp.ClientSSLError
        ):
            return f"Nobody answers at {address}. Check that address, and that `fednas serve` runs."
        return f"{address} hung up. It may not be the coordinator, or not know this certificate."


class Unreachable(FedNASError):
    pass


async def _in_parallel(move: Callable[[int], Awaitable[bytes]], offsets: range) -> list[bytes]:
    places = asyncio.Semaphore(CHUNKS_AT_ONCE)

    async def one(offset: int) -> bytes:
        async with places:
            return await move(offset)

    tasks = [asyncio.ensure_future(one(offset)) for offset in offsets]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
