"""The executor of a real study: envelopes wait here until their sites come for them."""

import logging
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from filelock import FileLock, Timeout

from fednas.errors import FedNASError, some_of
from fednas.federation.channel import Envelope
from fednas.site.messages import Message
from fednas.study.kits import Enrolment
from fednas.study.loop import WAKE_SECONDS, Submit, background_loop
from fednas.study.mailbox import Mailbox, Pending
from fednas.study.progress import Reminder
from fednas.study.responder import Responder

LINGER_SECONDS = 600  # for a site that is connected, but neither receives nor sends

log = logging.getLogger(__name__)


class Posted(NamedTuple):
    mailbox: Mailbox
    pending: Pending


class Hub:
    """The coordinator's way to its sites. `open_hub` makes one."""

    def __init__(self, responder: Responder, spool: Path, submit: Submit) -> None:
        self._responder = responder
        self._spool = spool
        self._submit = submit

    @property
    def enrolment(self) -> Enrolment:
        """The sites that are enrolled now, which `fednas enrol` may change during a study."""
        return self._responder.enrolment

    @property
    def mailboxes(self) -> dict[str, Mailbox]:
        return self._responder.mailboxes

    def mailbox(self, site: str) -> Mailbox:
        return self._responder.mailbox(site)

    def exchange(
        self,
        sites: Sequence[str],
        envelopes: Iterable[Envelope],
        deadline: float | None,
        linger: bool = False,
        excused: Collection[str] = (),
    ) -> Iterator[Message | None]:
        """Send all envelopes at once, and give their answers in the same order.

        An answer is None if its site was too late, or is no longer enrolled.

        Args:
            sites: The sites' names, by the numbers that the envelopes carry.
            envelopes: A site gets its envelopes one after the other.
            deadline: The seconds to wait for all answers, or None for no limit.
            linger: Whether to wait past the deadline for a site that is still busy. The deadline
                then counts from the site's last sign of life.
            excused: Sites that are waited for only while they are connected.
        """
        posted = self.post(sites, envelopes)
        started = time.monotonic()
        reminder = Reminder()

        def is_late(mailbox: Mailbox) -> bool:
            if mailbox.site in excused and not mailbox.is_connected:
                return True
            if not deadline:
                return False
            now = time.monotonic()
            if linger:
                is_silent = now - max(started, mailbox.last_alive) > deadline
                return is_silent or now - max(started, mailbox.last_request) > LINGER_SECONDS
            # A site that has missed a deadline, and has not come back, is not waited for again.
            is_away = mailbox.missed and not all(other.mailbox.missed for other in posted)
            return is_away or now - started > deadline

        try:
            for mailbox, pending in posted:
                while not pending.done.done():
                    if mailbox.site not in self.enrolment.users or is_late(mailbox):
                        break
                    if reminder.is_due():
                        say_who_is_missing([x for x in posted if not is_late(x.mailbox)])
                    self.wait_for_any([Posted(mailbox, pending)])
                self._submit(_withdraw([Posted(mailbox, pending)])).result()
                yield None if pending.done.cancelled() else pending.answer()
                pending.file.unlink(missing_ok=True)
        finally:
            self.withdraw(posted)

    def post(self, sites: Sequence[str], envelopes: Iterable[Envelope]) -> list[Posted]:
        """Put envelopes into their sites' mailboxes, without waiting for answers."""
        self.raise_failure()
        posted = []
        for envelope in envelopes:
            mailbox = self.mailbox(sites[envelope.site])
            posted.append(Posted(mailbox, Pending.of(envelope, mailbox.terms, self._spool)))
        self._submit(self._deliver(posted)).result()
        return posted

    def wait_for_any(self, posted: Sequence[Posted]) -> None:
        """Wait until one of those envelopes is answered, but only for a moment."""
        answers = [pending.done for _, pending in posted]
        wait([*answers, self._responder.failure], WAKE_SECONDS, FIRST_COMPLETED)
        self.raise_failure()

    def withdraw(self, posted: list[Posted]) -> None:
        """Take back the envelopes that have no answer yet, and delete the answers of the others."""
        if not all(pending.done.done() for _, pending in posted):
            self._submit(_withdraw(posted)).result()
        for _, pending in posted:
            pending.file.unlink(missing_ok=True)

    def turn_away_all_but(self, members: Collection[str], reason: str) -> None:
        """From now on, tell any other site that calls why it is not in the study."""
        self._submit(self._responder.turn_away_all_but(frozenset(members), reason)).result()

    def raise_failure(self) -> None:
        """Raise the error that has stopped the network's thread, if any. Call it while you wait."""
        if self._responder.failure.done():
            self._responder.failure.result()

    async def _deliver(self, posted: list[Posted]) -> None:
        for mailbox, pending in posted:
            mailbox.queue.append(pending)
            await self._responder.answer_poll(mailbox)


async def _withdraw(posted: list[Posted]) -> None:
    """Cancel the envelopes that have no answer yet, and let the mailboxes forget all."""
    for mailbox, pending in posted:
        if not pending.done.done():
            pending.done.cancel()
            mailbox.missed = True
        mailbox.current()


def say_who_is_missing(posted: Sequence[Posted]) -> None:
    """Log the sites that have not answered, each with how far it has come."""
    states: dict[str, str] = {}
    for mailbox, pending in posted:
        if not pending.done.done():
            state = pending.progress() if mailbox.is_connected else "is not connected"
            states.setdefault(mailbox.site, state)
    if states:
        described = [f"{site!r} ({state})" for site, state in states.items()]
        log.info("Waiting for %s.", some_of(described))


@contextmanager
def open_hub(kits: Path) -> Iterator[Hub]:
    """Serve the sites that are enrolled in a folder, until the block ends."""
    responder = Responder(kits)
    try:
        lock = FileLock(kits / ".lock").acquire(timeout=0)
    except Timeout:
        raise FedNASError(
            f"Another study is being served from {kits}. Wait for it to end."
        ) from None
    with lock:
        for stale in kits.glob(".spool-*"):  # of a coordinator that was killed
            shutil.rmtree(stale)
        # Not in the system's folder for temporary files, which may lie in memory.
        with TemporaryDirectory(dir=kits, prefix=".spool-") as spool, background_loop() as submit:
            try:
                submit(responder.open()).result()
                yield Hub(responder, Path(spool), submit)
            finally:
                submit(responder.close()).result()
