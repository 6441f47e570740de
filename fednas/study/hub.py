"""The executor of a real study: letters wait here until their sites come for them."""

import asyncio
import logging
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nats
from filelock import FileLock, Timeout

from fednas.errors import FedNASError, some_of
from fednas.federation.channel import Envelope
from fednas.site.messages import Message
from fednas.study.chunks import CHUNK
from fednas.study.kits import COORDINATOR, Enrolment, host_of, tls_context
from fednas.study.loop import Submit, background_loop
from fednas.study.mailbox import Mailbox, Pending
from fednas.study.server import NatsServer

FIRST_REMINDER, REMINDERS = 10, 60  # seconds
QUEUED_BYTES = 32 * CHUNK  # from one site, so that a flood delays no other

log = logging.getLogger(__name__)
# Python 3.11 remarks on this whenever a connection ends that nats-py has upgraded to TLS.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received" not in record.getMessage())


class Hub:
    def __init__(self, kits: Path, spool: Path, submit: Submit) -> None:
        self.enrolment, self._kits, self._spool, self._submit = (
            Enrolment.of(kits),
            kits,
            spool,
            submit,
        )
        self.mailboxes = {site: Mailbox(site) for site in self.enrolment.users}
        self._server, self._context = NatsServer(kits), tls_context(kits, COORDINATOR)
        self._client: Any = None
        submit(self._connect()).result()
        self._watch: Future[None] = submit(self._keep_up())

    def exchange(
        self, sites: Sequence[str], envelopes: Iterable[Envelope], deadline: float | None
    ) -> Iterator[Message | None]:
        """An `Execute`, given the sites' names by their numbers. All letters go out at once."""
        posted = self.post(sites, envelopes)
        started, remind_at = time.monotonic(), FIRST_REMINDER
        try:
            for mailbox, pending in posted:
                while not pending.done.done() and mailbox.site in self.enrolment.users:
                    waited = time.monotonic() - started
                    if deadline and (waited > deadline or self._is_away(mailbox, posted)):
                        break
                    if waited > remind_at:
                        late = dict.fromkeys(
                            repr(its.site) for its, x in posted if not x.done.done()
                        )
                        log.info("Waiting for %s.", some_of([*late]))
                        remind_at += REMINDERS
                    if self._watch in wait([pending.done, self._watch], 0.2, FIRST_COMPLETED).done:
                        self._watch.result()
                if self._submit(self._withdraw(mailbox, pending)).result():
                    yield None
                else:
                    yield pending.answer()
                pending.file.unlink(missing_ok=True)
        finally:
            for mailbox, pending in posted:
                if not pending.done.done():
                    self._submit(self._withdraw(mailbox, pending)).result()

    def post(
        self, sites: Sequence[str], envelopes: Iterable[Envelope]
    ) -> list[tuple[Mailbox, Pending]]:
        mailboxes = list(map(self.mailbox, sites))
        posted = [
            (mailboxes[x.site], Pending.of(x, mailboxes[x.site].terms, self._spool))
            for x in envelopes
        ]
        self._submit(self._post(posted)).result()
        return posted

    def mailbox(self, site: str) -> Mailbox:
        return self.mailboxes.setdefault(site, Mailbox(site))

    def close(self) -> None:
        self._watch.cancel()
        with suppress(Exception):  # the server ends either way
            self._submit(self._client.drain()).result(timeout=5)
        self._server.stop()

    def _is_away(self, mailbox: Mailbox, posted: list[tuple[Mailbox, Pending]]) -> bool:
        """One that has missed a deadline and been silent since is not waited for each time."""
        return mailbox.missed and any(not other.missed for other, _ in posted)

    async def _post(self, posted: list[tuple[Mailbox, Pending]]) -> None:
        for mailbox, pending in posted:
            mailbox.envelopes.append(pending)
        for mailbox in list(self.mailboxes.values()):
            if mailbox.inbox and (notice := mailbox.notice()):
                inbox, mailbox.inbox = mailbox.inbox, ""
                with suppress(nats.errors.Error):  # the site polls again
                    await self._client.publish(inbox, notice)

    async def _withdraw(self, mailbox: Mailbox, pending: Pending) -> bool:
        """Gives whether it was still unanswered."""
        if withdrawn := pending.done.cancel():
            mailbox.missed = True
        mailbox.current()  # which drops what is done
        return withdrawn

    async def _keep_up(self) -> None:
        """Restarts a server that has died, and follows `fednas enrol`."""
        while True:
            await asyncio.sleep(0.5)
            before = self.enrolment
            with suppress(FedNASError):
                self.enrolment = Enrolment.of(self._kits)
            if not (self._server.running and self._client.is_connected):
                log.warning("nats-server has stopped, and starts again.")
                await self._connect()
            elif self.enrolment != before:
                self._server.admit(self.enrolment)
                await self._subscribe(self.enrolment.users.items() - before.users.items())

    async def _connect(self) -> None:
        async def quietly(_: Exception) -> None:
            pass

        self._server.start(self.enrolment)
        while self._server.running:
            await asyncio.sleep(0.1)
            with suppress(OSError, nats.errors.Error):
                self._client = await nats.connect(
                    f"tls://127.0.0.1:{self._server.port}",
                    tls=self._context,
                    tls_hostname=host_of(self.enrolment.address),
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    error_cb=quietly,
                )
                return await self._subscribe(self.enrolment.users.items())
        raise self._server.failure(self.enrolment)

    async def _subscribe(self, users: Iterable[tuple[str, str]]) -> None:
        for site, user in users:
            mailbox = self.mailbox(site)

            async def serve(request: Any, mailbox: Mailbox = mailbox, user: str = user) -> None:
                # The server does not check where a reply goes, which may be another's inbox.
                if (
                    request.reply.startswith(f"in.{user}.")
                    and self.enrolment.users.get(mailbox.site) == user
                ):
                    reply = mailbox.serve(request.subject.rpartition(".")[2], request.data)
                    mailbox.inbox = "" if reply else request.reply
                    if reply:
                        await self._client.publish(request.reply, reply)

            await self._client.subscribe(
                f"up.{user}.*", cb=serve, pending_bytes_limit=QUEUED_BYTES, pending_msgs_limit=256
            )


@contextmanager
def open_hub(kits: Path) -> Iterator[Hub]:
    Enrolment.of(kits)
    try:
        lock = FileLock(kits / ".lock").acquire(timeout=0)
    except Timeout:
        raise FedNASError(
            f"Another study is being served from {kits}. Wait for it to end."
        ) from None
    # Not in the system's folder for temporary files, which may lie in memory.
    with lock, TemporaryDirectory(dir=kits, prefix=".spool-") as spool, background_loop() as submit:
        for stale in set(kits.glob(".spool-*")) - {Path(kits, Path(spool).name)}:
            shutil.rmtree(stale, ignore_errors=True)
        hub = Hub(kits, Path(spool), submit)
        try:
            yield hub
        finally:
            hub.close()
