"""The coordinator's blocking interface to the sites of a study: send messages, and get answers.

An envelope is a message with the number of the site that it is for. Sites only dial out, so an
envelope waits in its site's mailbox until the site fetches it. The `Responder` serves the mailboxes
on a background thread. Answers wait in a temporary folder, the spool, until they are read.
"""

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
from fednas.study.mailbox import Mailbox, PendingAnswer
from fednas.study.progress import Reminder
from fednas.study.responder import Responder

LINGER_SECONDS = 600  # the longest wait for a site that is connected, but transfers nothing

log = logging.getLogger(__name__)


class PostedEnvelope(NamedTuple):
    """An envelope that was put into a site's mailbox, with the state of its answer."""

    mailbox: Mailbox
    pending: PendingAnswer


class Hub:
    """Sends envelopes to the sites of a study, and collects their answers. `open_hub` makes one."""

    def __init__(self, responder: Responder, spool: Path, submit: Submit) -> None:
        """Wrap a responder that is already serving.

        Args:
            responder: Replies to the sites' requests, on the background thread.
            spool: The folder in which answers wait until they are read.
            submit: Starts a coroutine on the background thread.
        """
        self._responder = responder
        self._spool = spool
        self._submit = submit

    @property
    def enrolment(self) -> Enrolment:
        """The sites that are enrolled now, which `fednas enrol` may change during a study."""
        return self._responder.enrolment

    @property
    def mailboxes(self) -> dict[str, Mailbox]:
        """All mailboxes, by their sites' names."""
        return self._responder.mailboxes

    def mailbox(self, site: str) -> Mailbox:
        """Return the mailbox of the site with that name, which is created if there is none."""
        return self._responder.mailbox(site)

    def exchange(
        self,
        sites: Sequence[str],
        envelopes: Iterable[Envelope],
        deadline: float | None,
        linger: bool = False,
        excused: Collection[str] = (),
    ) -> Iterator[Message | None]:
        """Send all envelopes at once, and yield their answers in the same order.

        An answer is None if its site was too late, or is no longer enrolled.

        Args:
            sites: The sites' names, indexed by the numbers that the envelopes carry.
            envelopes: What to send. A site with several gets them one after the other.
            deadline: The seconds to wait for all answers, or None for no limit.
            linger: Whether to wait past the deadline for a site that is still busy. The deadline
                then counts from the site's last sign of life.
            excused: Names of sites that are waited for only while they are connected.
        """
        posted = self.post(sites, envelopes)
        started = time.monotonic()
        reminder = Reminder()

        def is_late(mailbox: Mailbox) -> bool:
            """Tell whether to stop waiting for the answer of that mailbox's site."""
            if mailbox.site in excused and not mailbox.is_connected:
                return True
            if not deadline:
                return False
            now = time.monotonic()
            if linger:
                is_silent = now - max(started, mailbox.last_alive) > deadline
                return is_silent or now - max(started, mailbox.last_request) > LINGER_SECONDS
            # A site that has missed a deadline, and has not come back, is not waited for again.
            all_missed = all(other.mailbox.missed_deadline for other in posted)
            is_away = mailbox.missed_deadline and not all_missed
            return is_away or now - started > deadline

        try:
            for request in posted:
                mailbox, pending = request
                while not pending.is_settled:
                    if mailbox.site not in self.enrolment.users or is_late(mailbox):
                        break
                    if reminder.is_due():
                        log_missing_sites([other for other in posted if not is_late(other.mailbox)])
                    self.wait_briefly([request])
                self._submit(_cancel_unanswered([request])).result()
                yield None if pending.done.cancelled() else pending.read_answer()
                pending.file.unlink(missing_ok=True)
        finally:
            self.withdraw(posted)

    def post(self, sites: Sequence[str], envelopes: Iterable[Envelope]) -> list[PostedEnvelope]:
        """Put envelopes into their sites' mailboxes, without waiting for answers.

        Args:
            sites: The sites' names, indexed by the numbers that the envelopes carry.
            envelopes: What to send.
        """
        self._raise_background_error()
        posted = []
        for envelope in envelopes:
            mailbox = self.mailbox(sites[envelope.site])
            pending = PendingAnswer.of(envelope, mailbox.config_json, self._spool)
            posted.append(PostedEnvelope(mailbox, pending))
        self._submit(self._enqueue(posted)).result()
        return posted

    def wait_briefly(self, posted: Sequence[PostedEnvelope]) -> None:
        """Wait until one of those envelopes is answered, but for WAKE_SECONDS at most."""
        answers = [pending.done for _, pending in posted]
        wait([*answers, self._responder.failure], WAKE_SECONDS, FIRST_COMPLETED)
        self._raise_background_error()

    def withdraw(self, posted: list[PostedEnvelope]) -> None:
        """Take back the envelopes that have no answer yet, and delete the answers of the others."""
        if not all(pending.is_settled for _, pending in posted):
            self._submit(_cancel_unanswered(posted)).result()
        for _, pending in posted:
            pending.file.unlink(missing_ok=True)

    def turn_away_all_but(self, members: Collection[str], reason: str) -> None:
        """From now on, send any site outside the study away when it connects.

        Args:
            members: The names of the sites that take part.
            reason: The text that the other sites print as they end.
        """
        self._submit(self._responder.turn_away_all_but(frozenset(members), reason)).result()

    def _raise_background_error(self) -> None:
        """Raise the error that the background thread has met, such as a full disk, if any."""
        if self._responder.failure.done():
            self._responder.failure.result()

    async def _enqueue(self, posted: list[PostedEnvelope]) -> None:
        """Append the envelopes to their mailboxes, and hand them to the sites that are waiting."""
        for mailbox, pending in posted:
            mailbox.queue.append(pending)
            await self._responder.answer_waiting_poll(mailbox)


async def _cancel_unanswered(posted: list[PostedEnvelope]) -> None:
    """Cancel the envelopes that have no answer yet, and take all of them out of the mailboxes."""
    for mailbox, pending in posted:
        if not pending.is_settled:
            pending.done.cancel()
            mailbox.missed_deadline = True
        mailbox.drop_settled()


def log_missing_sites(posted: Sequence[PostedEnvelope]) -> None:
    """Log the sites that have not answered those envelopes, each with how far it has come."""
    states: dict[str, str] = {}
    for mailbox, pending in posted:
        if not pending.is_settled:
            state = pending.describe_progress() if mailbox.is_connected else "is not connected"
            states.setdefault(mailbox.site, state)
    if states:
        described = [f"{site!r} ({state})" for site, state in states.items()]
        log.info("Waiting for %s.", some_of(described))


@contextmanager
def open_hub(kits: Path) -> Iterator[Hub]:
    """Start the message server and the background thread, and stop both as the block ends.

    Args:
        kits: The folder that `fednas enrol` wrote, with the certificates and the list of sites.
            It is locked, so that it serves one study at a time.
    """
    responder = Responder(kits)
    try:
        lock = FileLock(kits / ".lock").acquire(timeout=0)
    except Timeout:
        raise FedNASError(
            f"Another study is being served from {kits}. Wait for it to end."
        ) from None
    with lock:
        for stale_spool in kits.glob(".spool-*"):  # left by a coordinator that was killed
            shutil.rmtree(stale_spool)
        # Not in the system's folder for temporary files, which may lie in memory.
        with TemporaryDirectory(dir=kits, prefix=".spool-") as spool, background_loop() as submit:
            try:
                submit(responder.open()).result()
                yield Hub(responder, Path(spool), submit)
            finally:
                submit(responder.close()).result()
