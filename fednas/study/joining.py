"""What `fednas join` runs at a site: it takes each message from the coordinator, and answers it.

A kit is the folder with the site's certificate, and the rules are the options of `fednas join`. An
envelope is one message, with an id, a JSON header and a binary payload. The config is what the
coordinator says about the study, and the profile is what the site says about its data. A farewell
is the coordinator's last message.
"""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import ValidationError
from rich.prompt import Confirm

import fednas
from fednas.console import console, printable
from fednas.errors import FedNASError, Refusal
from fednas.study.banner import banner
from fednas.study.chunks import TAG_BYTES
from fednas.study.key_exchange import exchange_keys
from fednas.study.link import Link, Unreachable, Withdrawn
from fednas.study.loop import Submit, background_loop
from fednas.study.records import MESSAGES, JoinedStudy, Records
from fednas.study.wire import (
    DESCRIBE,
    FAREWELL,
    UNREADABLE_MESSAGE,
    JoinOptions,
    Profile,
    StudyConfig,
)

if TYPE_CHECKING:
    from fednas.study.participant import Participant

RETURNING = (
    "This site goes on with its study, and waits for the coordinator without limit. If the study "
    "has ended meanwhile, ask the coordinator to repeat its `fednas serve`."
)
REASON_LENGTH = 2000  # the most characters of a farewell's reason that are shown
FAREWELL_SECONDS = (
    5  # the wait for each step after a farewell, as the coordinator may have gone by then
)

log = logging.getLogger(__name__)


def join(kit: Path, out: Path, rules: JoinOptions, wait: float) -> None:
    """Take part in a study until the coordinator ends it. Raise if the site then has no model.

    Args:
        kit: The folder that the coordinator has handed to this site.
        out: The site's output folder, for its model and its records.
        rules: The operator's options.
        wait: The seconds to wait for the first connection. A site with an unfinished study waits
            without limit.
    """
    records = Records(out, rules)
    is_returning = records.has_begun and not records.has_model
    link = Link(kit, patience=None if is_returning else wait)
    with records.locked(), background_loop() as submit:
        if is_returning:
            log.info(RETURNING)
        session = None
        try:
            # Before the slow imports, so that a wrong address or kit shows at once.
            submit(link.connect()).result()
            submit(
                link.report(b"")
            )  # no error: it tells the coordinator to wait for this site again
            session = _Session(link, submit, records)
            session.run_until_farewell()
        except Unreachable:
            if not records.has_model:
                raise
            log.info("The coordinator cannot be reached. This site's study had already ended.")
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


def preview(kit: Path, rules: JoinOptions, wait: float) -> None:
    """Print the study and what would leave the site, without reading an image or answering.

    Args:
        kit: The folder that the coordinator has handed to this site.
        rules: The operator's options.
        wait: The seconds to wait for a connection.
    """
    link = Link(kit, wait)
    with background_loop() as submit:
        try:
            id, header, payload = submit(link.next_envelope()).result()
            if header == FAREWELL:
                raise FedNASError(
                    _read_reason(payload) or "The study has ended. Ask its coordinator."
                )
            config = StudyConfig.model_validate_json(
                submit(link.fetch_config(id)).result(), extra="ignore"
            )
        except (ValidationError, Withdrawn) as error:
            raise FedNASError("The study changed as it was being read. Try again.") from error
        finally:
            submit(link.close()).result()
    console.print(banner(config.settings, rules.min_images))
    console.print("This was a preview. Nothing about this site's data was sent.")


class _Answered(NamedTuple):
    """A task that the site has carried out, and its answer. Each is a header and a payload."""

    task: tuple[bytes, bytes]
    answer: tuple[bytes, bytes]


class _Session:
    """Answers the coordinator's messages for one site, from connecting until the farewell."""

    def __init__(self, link: Link, submit: Submit, records: Records) -> None:
        """Set up the site's side of a study. Its images are read once the config has come.

        Args:
            link: Fetches messages from the coordinator, and sends the answers.
            submit: Starts one of the link's coroutines on the network's thread.
            records: The site's output folder, and its operator's rules.
        """
        from fednas.study.participant import Participant  # brings in torch, which takes seconds

        self.site = Participant(link.kit.site, records.folder, records.rules, records.joined)
        self._link = link
        self._submit = submit
        self._records = records
        self._config: StudyConfig | None = None
        self._config_tag = b""  # its short hash, with which the ids of its envelopes begin
        self._profile = Profile(version=fednas.__version__)
        self._shown_settings: dict[str, Any] | None = None  # as last printed for the operator
        self._last_answered: _Answered | None = None

    def run_until_farewell(self) -> None:
        """Fetch, log and answer one message after another, until the coordinator ends the study."""
        while True:
            id, header, payload = self._submit(self._link.next_envelope()).result()
            self._records.note_received(header, len(header) + len(payload))
            if header == FAREWELL:
                break
            with suppress(Withdrawn):
                answer = self._answer(id, header, payload)
                self._records.note_sent(header, *answer)
                self._submit(self._link.answer(id, *answer)).result()
        self._leave(id, _read_reason(payload))

    def _leave(self, id: bytes, reason: str) -> None:
        """Confirm the farewell, and record whether the site has the study's final model.

        Args:
            id: The id of the farewell's envelope.
            reason: Why this site has no model, which is then raised as an error, or else "".
        """
        records = self._records
        config = None
        with suppress(Withdrawn, TimeoutError, ValidationError):
            if id[:TAG_BYTES] == self._config_tag:
                config = self._config
            elif records.has_begun:  # it may be another study's farewell
                config = self._fetch_config(id, FAREWELL_SECONDS)
        records.note_sent(FAREWELL, b"{}")
        with suppress(Withdrawn, TimeoutError):
            self._submit(self._link.answer(id, b"{}", b"")).result(FAREWELL_SECONDS)
        if config and config.has_begun:
            records.require_same_study(config)
            records.note_model(is_current=not reason)
        if reason:
            raise FedNASError(reason)

    def _fetch_config(self, id: bytes, timeout: float | None = None) -> StudyConfig:
        """Download and log the config for the envelope with that id, within `timeout` seconds."""
        config_json = self._submit(self._link.fetch_config(id)).result(timeout)
        self._records.note_received(b'{"kind":"terms"}', len(config_json))
        return StudyConfig.model_validate_json(config_json, extra="ignore")

    def _answer(self, id: bytes, header: bytes, payload: bytes) -> tuple[bytes, bytes]:
        """Return the header and payload that answer the envelope with that id, header and payload.

        If the id shows that the study's config has changed, the new one is accepted first.
        """
        if id[:TAG_BYTES] != self._config_tag:
            with self._reporting_errors(b"data"):
                self._config = self._fetch_config(id)
                self._accept(self._config, header)
            self._config_tag = id[:TAG_BYTES]
            self._last_answered = None
        if header == DESCRIBE:
            return self._profile.model_dump_json(exclude_defaults=True).encode(), b""

        # A task comes twice if the coordinator restarted before it had read the answer.
        if self._last_answered and self._last_answered.task == (header, payload):
            return self._last_answered.answer
        with self._reporting_errors(b"task"):
            answer = self.site.perform(header, payload)
        self._last_answered = _Answered((header, payload), answer)
        if json.loads(header)["kind"] == "adopt":
            self._records.note_model(is_current=json.loads(answer.header)["found"])
        return answer

    def _accept(self, config: StudyConfig, header: bytes) -> None:
        """Show a study to the operator, check it, read the data as it says, and update the profile.

        Args:
            config: What the coordinator has sent about the study.
            header: The header of the message that is to be answered under this config.
        """
        if config.version != fednas.__version__:
            if header != DESCRIBE:  # the answer to that tells the coordinator of the difference
                raise Refusal(
                    f"The coordinator has FedNAS {config.version:.20}. Install that version."
                )
            return
        records = self._records
        is_new = config.settings != self._shown_settings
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
    def _reporting_errors(self, trouble: bytes) -> Iterator[None]:
        """Send the coordinator one word on any error in the block, and raise the error again.

        Args:
            trouble: That word, b"data" or b"task". A refusal is reported as b"refusal" instead.
        """
        try:
            yield
        except Withdrawn:
            raise
        except Exception as error:
            word = b"refusal" if isinstance(error, Refusal) else trouble
            report = json.dumps({"trouble": word.decode()}).encode()
            self._records.note_sent(b'{"kind":"trouble"}', report)
            self._submit(self._link.report(word)).result()
            if isinstance(error, ValidationError | KeyError):
                raise FedNASError(UNREADABLE_MESSAGE) from error
            raise


def _read_reason(farewell_payload: bytes) -> str:
    """Decode a farewell's reason, shortened and without characters that a terminal would act on."""
    text = farewell_payload.decode(errors="replace")[:REASON_LENGTH]
    return "\n".join(map(printable, text.splitlines()))


def _ask_consent() -> None:
    """Ask on the terminal whether to take part, and raise a Refusal unless the answer is yes."""
    with suppress(EOFError):
        if Confirm.ask("Take part in this study?", console=console):
            return
    raise Refusal("This site does not take part. Nothing about its data was sent.")
