"""A site's loop: take a letter, log it, answer it, and log the answer."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

import fednas
from fednas.console import console
from fednas.errors import FedNASError
from fednas.study.chunks import TAG_BYTES
from fednas.study.link import Gone, Link, Unreachable
from fednas.study.loop import Submit, background_loop
from fednas.study.records import Records
from fednas.study.wire import DESCRIBE, FAREWELL, Profile, Refusal, Rules, StudyConfig

log = logging.getLogger(__name__)


def join(kit: Path, out: Path, rules: Rules, wait: float) -> None:
    """Take part until the coordinator says that the study has ended."""
    records = Records(out, rules)
    link = Link(kit, None if records.has_begun and not records.has_model else wait)
    with records.locked(), background_loop() as submit:
        try:
            # Before the slow imports, so that a wrong address or kit shows at once.
            submit(link.connect()).result()
            submit(link.report(b""))
            _Visits(link, submit, records).until_farewell()
        except Unreachable:
            if not records.has_model:
                raise
            log.info("The coordinator has gone.")
        finally:
            submit(link.close()).result()
    if not records.has_model:
        raise FedNASError("The study has ended without a model for this site. Ask its coordinator.")
    console.print(f"This site's model is in {out}, ready for `fednas export` and `fednas predict`.")


class _Visits:
    def __init__(self, link: Link, submit: Submit, records: Records) -> None:
        from fednas.study.participant import Participant

        self._link, self._submit, self._records = link, submit, records
        self._site = Participant(link.kit.site, records.folder, records.rules)
        self._tag, self._profile = b"", Profile(version=fednas.__version__)
        self._last: tuple[Any, tuple[bytes, bytes]] = None, (b"", b"")

    def until_farewell(self) -> None:
        while True:
            id, header, payload = self._submit(self._link.next_envelope()).result()
            self._records.note("received", header, len(header) + len(payload))
            if header == FAREWELL:
                break
            with suppress(Gone):
                answer = self._answer(id, header, payload)
                self._records.note("sent", header, sum(map(len, answer)))
                self._submit(self._link.answer(id, *answer)).result()
        self._records.note("sent", header, 2)
        with suppress(Gone, TimeoutError):
            self._submit(self._link.answer(id, b"{}", b"")).result(timeout=5)
        if payload:
            raise FedNASError(f"The coordinator gave up: {payload.decode(errors='replace'):.600}")

    def _answer(self, id: bytes, header: bytes, payload: bytes) -> tuple[bytes, bytes]:
        if id[:TAG_BYTES] != self._tag:
            written = self._submit(self._link.terms(id)).result()
            self._records.note("received", b'{"kind":"terms"}', len(written))
            with self._reporting(b"data"):
                self._accept(StudyConfig.model_validate_json(written, extra="ignore"), header)
            self._tag, self._last = id[:TAG_BYTES], (None, (b"", b""))
        if header == DESCRIBE:
            return self._profile.model_dump_json().encode(), b""
        if (header, payload) != self._last[0]:  # or the line broke before the answer had arrived
            with self._reporting(b"task"):
                self._last = (header, payload), self._site.perform(header, payload)
        return self._last[1]

    def _accept(self, terms: StudyConfig, header: bytes) -> None:
        if terms.version == fednas.__version__:
            self._records.agree(terms)
            self._profile = self._site.accept(terms)
        elif header != DESCRIBE:  # whose answer tells the coordinator the same
            raise Refusal(f"The coordinator has FedNAS {terms.version:.20}. Install that version.")

    @contextmanager
    def _reporting(self, trouble: bytes) -> Iterator[None]:
        """The coordinator hears one word of an error, and waits for the site to come back."""
        try:
            yield
        except Exception as error:
            word = b"refusal" if isinstance(error, Refusal) else trouble
            self._records.note("sent", b'{"kind":"trouble"}', len(word))
            self._submit(self._link.report(word)).result()
            if isinstance(error, ValidationError | KeyError):
                raise FedNASError("The coordinator sent something malformed. Tell it.") from error
            raise
