"""A site's loop: take a message, log it, answer it, and log the answer."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError
from rich.prompt import Confirm

import fednas
from fednas.console import console, printable
from fednas.errors import FedNASError, Refusal
from fednas.study.banner import banner
from fednas.study.chunks import TAG_BYTES
from fednas.study.key_exchange import exchange_keys
from fednas.study.link import Gone, Link, Unreachable
from fednas.study.loop import Submit, background_loop
from fednas.study.records import MESSAGES, JoinedStudy, Records
from fednas.study.wire import DESCRIBE, FAREWELL, Profile, Rules, StudyConfig

if TYPE_CHECKING:
    from fednas.study.participant import Participant

MALFORMED = "The coordinator sent a message that this site cannot read. Tell its operator."
RETURNING = (
    "This site goes on with its study, and waits for the coordinator without limit. If the study "
    "has ended meanwhile, ask the coordinator to repeat its `fednas serve`."
)
REASON_LENGTH = 2000  # of a farewell, as it is shown
FAREWELL_SECONDS = 5  # for each step after it, as the coordinator may have gone by then

log = logging.getLogger(__name__)


def join(kit: Path, out: Path, rules: Rules, wait: float) -> None:
    """Take part until the coordinator says that the study has ended."""
    records = Records(out, rules)
    link = Link(kit, None if records.has_begun and not records.has_model else wait)
    with records.locked(), background_loop() as submit:
        if records.has_begun and not records.has_model:
            log.info(RETURNING)
        session = None
        try:
            # Before the slow imports, so that a wrong address or kit shows at once.
            submit(link.connect()).result()
            submit(link.report(b""))
            session = _Session(link, submit, records)
            session.until_farewell()
        except Unreachable:
            if not records.has_model:
                raise
            log.info("The coordinator has gone. The study had ended when it last spoke.")
        finally:
            submit(link.close()).result()
        if not records.has_model:
            raise FedNASError(
                f"The study has ended, and its model is not in {out}. If this site took part, look "
                "in the out= that it joined with, or restore that folder."
            )
        console.print(
            f"This site's model is in {out}, ready for `fednas export` and `fednas predict`."
        )
        _evaluate_here(records, session.site if session else None)


def _evaluate_here(records: Records, site: "Participant | None") -> None:
    """Write the site's evaluation of the study's model, unless its folder has that already.

    Args:
        site: The participant that has just taken part, whose images need not be read again.
    """
    from fednas.site.storage import PAGE, SEEN, holds_evaluation  # these bring in torch
    from fednas.study.participant import Participant

    out, joined = records.folder, JoinedStudy.of(records.folder)
    if not (out / SEEN).exists():
        site = site or Participant("site", out, records.rules, joined)
        try:
            site.write_site_files(joined.config)
        except FedNASError as error:
            log.warning("It is not evaluated yet. %s Then repeat this command.", error)
            return
    if holds_evaluation(out):
        console.print(f"{out / PAGE} shows how it does here. That page is for this site alone.")


def preview(kit: Path, rules: Rules, wait: float) -> None:
    """Print the study and what would leave. It reads no image, and answers nothing."""
    link = Link(kit, wait)
    with background_loop() as submit:
        try:
            id, header, payload = submit(link.next_envelope()).result()
            if header == FAREWELL:
                raise FedNASError(_reason(payload) or "The study has ended. Ask its coordinator.")
            config = StudyConfig.model_validate_json(
                submit(link.terms(id)).result(), extra="ignore"
            )
        except (ValidationError, Gone) as error:
            raise FedNASError("The study changed as it was being read. Try again.") from error
        finally:
            submit(link.close()).result()
    console.print(banner(config.settings, rules.min_images))
    console.print("This was a preview. Nothing about this site's data was sent.")


class _Session:
    def __init__(self, link: Link, submit: Submit, records: Records) -> None:
        from fednas.study.participant import Participant  # brings in torch, which takes seconds

        self._link, self._submit, self._records = link, submit, records
        self.site = Participant(link.kit.site, records.folder, records.rules, records.joined)
        self._tag, self._profile = b"", Profile(version=fednas.__version__)
        self._config: StudyConfig | None = None  # the terms with that tag
        self._shown_settings: dict[str, Any] | None = None
        self._last: tuple[Any, tuple[bytes, bytes]] = None, (b"", b"")

    def until_farewell(self) -> None:
        while True:
            id, header, payload = self._submit(self._link.next_envelope()).result()
            self._records.note_received(header, len(header) + len(payload))
            if header == FAREWELL:
                break
            with suppress(Gone):
                answer = self._answer(id, header, payload)
                self._records.note_sent(header, *answer)
                self._submit(self._link.answer(id, *answer)).result()
        self._leave(id, _reason(payload))

    def _leave(self, id: bytes, reason: str) -> None:
        """Answer a farewell. It has a reason if this site has not got the study's model."""
        records, config = self._records, None
        with suppress(Gone, TimeoutError, ValidationError):
            if id[:TAG_BYTES] == self._tag:
                config = self._config
            elif records.has_begun:  # it may be another study's farewell
                config = self._fetch_terms(id, FAREWELL_SECONDS)
        records.note_sent(FAREWELL, b"{}")
        with suppress(Gone, TimeoutError):
            self._submit(self._link.answer(id, b"{}", b"")).result(FAREWELL_SECONDS)
        if config and config.has_begun:
            records.require_same_study(config)
            records.note_model(is_current=not reason)
        if reason:
            raise FedNASError(reason)

    def _fetch_terms(self, id: bytes, timeout: float | None = None) -> StudyConfig:
        written = self._submit(self._link.terms(id)).result(timeout)
        self._records.note_received(b'{"kind":"terms"}', len(written))
        return StudyConfig.model_validate_json(written, extra="ignore")

    def _answer(self, id: bytes, header: bytes, payload: bytes) -> tuple[bytes, bytes]:
        if id[:TAG_BYTES] != self._tag:
            with self._reporting(b"data"):
                self._config = self._fetch_terms(id)
                self._accept(self._config, header)
            self._tag, self._last = id[:TAG_BYTES], (None, (b"", b""))
        if header == DESCRIBE:
            return self._profile.model_dump_json(exclude_defaults=True).encode(), b""
        if (header, payload) != self._last[0]:  # or the line broke before the answer had arrived
            with self._reporting(b"task"):
                self._last = (header, payload), self.site.perform(header, payload)
            if json.loads(header)["kind"] == "adopt":
                self._records.note_model(is_current=json.loads(self._last[1][0])["found"])
        return self._last[1]

    def _accept(self, config: StudyConfig, header: bytes) -> None:
        if config.version != fednas.__version__:
            if header != DESCRIBE:  # whose answer tells the coordinator the same
                raise Refusal(
                    f"The coordinator has FedNAS {config.version:.20}. Install that version."
                )
            return
        records, is_new = self._records, config.settings != self._shown_settings
        if is_new:
            self._shown_settings = config.settings
            console.print(banner(config.settings, records.rules.min_images))
            console.print(f"{records.folder / MESSAGES} lists every message.\n")
        records.require_acceptable(config)
        if is_new and not records.has_begun and sys.stdin.isatty():
            _ask_consent()
        self._profile = self.site.accept(config)
        if config.secure:
            keys = exchange_keys(records.folder, config, records.has_begun)
            self._profile = self._profile.model_copy(update=keys)
        if config.has_begun:
            records.begin(config, self.site.decoding, self.site.checksum_key)

    @contextmanager
    def _reporting(self, trouble: bytes) -> Iterator[None]:
        """The coordinator hears one word of an error, and waits for the site to come back."""
        try:
            yield
        except Gone:
            raise
        except Exception as error:
            word = b"refusal" if isinstance(error, Refusal) else trouble
            sent = json.dumps({"trouble": word.decode()}).encode()
            self._records.note_sent(b'{"kind":"trouble"}', sent)
            self._submit(self._link.report(word)).result()
            if isinstance(error, ValidationError | KeyError):
                raise FedNASError(MALFORMED) from error
            raise


def _reason(farewell_payload: bytes) -> str:
    text = farewell_payload.decode(errors="replace")[:REASON_LENGTH]
    return "\n".join(map(printable, text.splitlines()))


def _ask_consent() -> None:
    with suppress(EOFError):
        if Confirm.ask("Take part in this study?", console=console):
            return
    raise Refusal("This site does not take part. Nothing about its data was sent.")
