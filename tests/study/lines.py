"""For tests and benchmarks of the transport alone: a bad line on loopback, and sites that echo."""

import asyncio
import math
import random
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from fednas.federation.channel import Envelope
from fednas.site.messages import Message
from fednas.study.kits import enrol
from fednas.study.link import Link, Withdrawn
from fednas.study.loop import background_loop
from tests.study.studies import free_port

PACKET_BYTES = 1460


def message(size, seed=0):
    return Message(b"{}", random.Random(seed).randbytes(size))


def envelope(size, site=0):
    return Envelope(site, message(size), 2**30)


def connect(kit):
    async def attempt():
        link = Link(kit, patience=0)
        try:
            await link.connect()
        finally:
            await link.close()

    asyncio.run(attempt())


@contextmanager
def echoing(*kits, reply=Message):
    """Run a site for each kit, which answers every envelope with `reply(header, payload)`."""

    async def serve(link):
        while True:
            id, header, payload = await link.next_envelope()
            with suppress(Withdrawn):
                await link.answer(id, *reply(header, payload))

    async def start(link):
        return asyncio.create_task(serve(link))

    async def stop(link, task):
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        await link.close()

    with background_loop() as submit:
        links = [Link(kit, patience=None) for kit in kits]
        tasks = [submit(start(link)).result() for link in links]
        try:
            yield
        finally:
            for link, task in zip(links, tasks, strict=True):
                submit(stop(link, task)).result()


@dataclass
class Direction:
    """One direction of a line, which all its connections share."""

    bits_per_second: float | None = None
    delay: float = 0  # seconds
    carried: int = 0  # bytes
    _free_at: float = 0

    async def carry(self, count):
        """Wait for as long as so many bytes take, behind those of other connections."""
        if self.bits_per_second:
            # The few milliseconds that a sleep overruns are not the line's.
            start = max(self._free_at, time.monotonic() - 0.005)
            self._free_at = start + 8 * count / self.bits_per_second
            await asyncio.sleep(self._free_at - time.monotonic())
        self.carried += count


@dataclass
class Line:
    """A relay between the sites and the server."""

    up: Direction = field(default_factory=Direction)
    down: Direction = field(default_factory=Direction)
    cut_after: float = math.inf  # each connection is cut once it has carried so many bytes
    cuts_silently: bool = False  # so that neither end is told
    server_port: int = field(default_factory=free_port)
    connections: int = 0

    @contextmanager
    def enrolled(self, kits, sites):
        """Enrol sites that dial this line, and run it."""
        with background_loop() as submit:
            relay = submit(asyncio.start_server(self._relay, "127.0.0.1")).result()
            address = f"127.0.0.1:{relay.sockets[0].getsockname()[1]}"
            enrol(kits, address, sites, listen=f"127.0.0.1:{self.server_port}")
            submit(relay.serve_forever())
            yield self

    async def _relay(self, from_site, to_site):
        carried = 0

        def write_unless_cut(writer, data):
            if not writer.is_closing():
                writer.write(data)

        async def forward(reader, writer, direction):
            nonlocal carried
            is_perfect = not direction.bits_per_second and math.isinf(self.cut_after)
            size = 2**18 if is_perfect else PACKET_BYTES
            loop = asyncio.get_running_loop()
            while carried < self.cut_after and (data := await reader.read(size)):
                await direction.carry(len(data))
                carried += len(data)
                if direction.delay:
                    loop.call_later(direction.delay, write_unless_cut, writer, data)
                else:
                    writer.write(data)
                await writer.drain()
            if self.cuts_silently and carried >= self.cut_after:
                await asyncio.Event().wait()

        writers = [to_site]
        try:
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self.server_port)
            writers.append(to_server)
            self.connections += 1
            directions = [(from_site, to_server, self.up), (from_server, to_site, self.down)]
            tasks = [asyncio.create_task(forward(*direction)) for direction in directions]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        except (ConnectionError, asyncio.CancelledError):  # no server yet, or the line has ended
            pass
        finally:
            for writer in writers:
                writer.transport.abort()


@contextmanager
def proxy_to(port, status="200 OK", tls=None):
    """Give the proxy's address, and the list of the requests that it gets."""
    requests = []

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
        writer.close()

    async def tunnel(from_site, to_site):
        with suppress(asyncio.CancelledError, asyncio.IncompleteReadError):
            requests.append(await from_site.read(2**16))
            to_site.write(f"HTTP/1.1 {status}\r\n\r\n".encode())
            if status == "200 OK":
                from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
                await asyncio.gather(copy(from_site, to_server), copy(from_server, to_site))
        to_site.close()

    with background_loop() as submit:
        proxy = submit(asyncio.start_server(tunnel, "127.0.0.1", ssl=tls)).result()
        submit(proxy.serve_forever())
        yield f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}", requests


def redate(path, kits, years):
    """Sign a certificate again, as if it had been issued so many years from now."""
    old = x509.load_pem_x509_certificate(path.read_bytes())
    start = datetime.now(UTC) + timedelta(days=365 * years - 1)
    builder = x509.CertificateBuilder(old.issuer, old.subject, old.public_key(), old.serial_number)
    builder = builder.not_valid_before(start).not_valid_after(start + timedelta(days=5 * 365))
    for extension in old.extensions:
        builder = builder.add_extension(extension.value, extension.critical)
    key = serialization.load_pem_private_key((kits / "authority.key").read_bytes(), None)
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
