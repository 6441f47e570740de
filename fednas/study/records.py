"""What a site records in its output folder: the study that it has joined, and every message.

`study.json` holds the config that the coordinator sent, and the rules, which are the options of
`fednas join`. `messages.csv` has a row for each message. A message has a JSON header, which names
its kind, stage and round, and a binary payload.
"""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock, Timeout

from fednas.atomic import write_bytes
from fednas.console import printable, size
from fednas.errors import Damaged, FedNASError, Refusal
from fednas.options import Options
from fednas.store import migrate
from fednas.store.files import append_csv
from fednas.store.identity import EXTENDABLE
from fednas.store.stored import CONFIG
from fednas.study.wire import JoinOptions, StudyConfig

STUDY = "study.json"
MESSAGES = "messages.csv"
SENT = "sent"  # the folder with copies of the sent messages
CARD = "model.json"
FORMAT = 2  # of study.json

log = logging.getLogger(__name__)


class JoinedStudy(Options):
    """The content of a site's study.json, which is written once its study has begun."""

    config: StudyConfig
    rules: JoinOptions
    working_folder: str  # the folder that the site's relative paths start from
    decoding: int  # the version of the rules by which it read and split its images
    checksum_key: str | None = (
        None  # a copy of the secret for checksums, so that the folder can move
    )
    awaits_model: bool = False  # whether the folder's model is missing, or from before an extension

    @classmethod
    def of(cls, folder: Path) -> Self:
        """Read the study.json in a site's output folder, in any release's format."""
        path = folder / STUDY
        try:
            fields = json.loads(path.read_bytes())
            migrate.require_format(fields.pop("format"), (1, FORMAT), path)
            return cls.model_validate(migrate.joined_study(fields))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damaged(path, "Restore it, or choose another out=.") from error


class _Subject(NamedTuple):
    """What a message is subject, as its header says. These are columns of messages.csv."""

    kind: str
    stage: str
    round: str


@dataclass
class Records:
    """Reads and writes the records in one site's output folder, under its operator's rules."""

    folder: Path
    rules: JoinOptions
    _kept_messages: int | None = None  # their number in sent/, once they have been counted

    @property
    def joined(self) -> JoinedStudy | None:
        """The study that this folder has begun, read from study.json, or None."""
        return JoinedStudy.of(self.folder) if self.has_begun else None

    @property
    def has_begun(self) -> bool:
        """Whether this folder has begun a study."""
        return (self.folder / STUDY).exists()

    @property
    def has_model(self) -> bool:
        """Whether the folder holds the study's final model, and none from before more rounds."""
        joined = self.joined
        return bool(joined and not joined.awaits_model and (self.folder / CARD).exists())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder and lock it for the block. Raise if another run has it, or had it."""
        files_of_other_runs = (CONFIG,) if self.has_begun else (CONFIG, CARD, "model.safetensors")
        for name in files_of_other_runs:
            if (self.folder / name).exists():
                raise FedNASError(f"{self.folder} holds another run's {name}. Choose another out=.")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.folder / ".lock").acquire(timeout=0)
        except Timeout:
            raise FedNASError(f"Another run is using {self.folder}. Choose another out=.") from None
        with lock:
            yield

    def require_acceptable(self, config: StudyConfig) -> None:
        """Raise unless the operator's rules allow that study, and this folder can serve it.

        A folder that has begun a study serves only that one, and only its rounds may change.
        """
        if not self.rules.allow_plain and not config.secure:
            raise Refusal(
                "This study has no secure aggregation, so its coordinator would read this site's "
                "own updates and sums. Ask for secure_aggregation=true, or accept that with "
                "--allow-plain."
            )
        if not self.rules.allow_plain and config.settings.get("privacy.repeatable"):
            raise Refusal(
                "This study has privacy.repeatable=true, so the coordinator can work out from the "
                "seed the secret that hides this site's feature sums, and any privacy noise. Ask "
                "for a study without it, or accept that with --allow-plain."
            )
        joined = self.joined
        if joined is None:
            return
        self.require_same_study(config)
        before, now = joined.config.settings, config.settings
        for key in sorted((before.keys() & now.keys()) - {*EXTENDABLE}):
            if before[key] != now[key]:
                raise Refusal(
                    f"{self.folder} belongs to a study with another {key:.80}. For this one, "
                    "choose another out=."
                )
        if config.secure and self.rules.min_images != joined.rules.min_images:
            raise FedNASError(
                f"This site began the study with --min-images {joined.rules.min_images}, and the "
                "coordinator relies on that number. Join with the same --min-images again."
            )

    def require_same_study(self, config: StudyConfig) -> None:
        """Raise if this folder has begun a study with another id than the one in that config."""
        joined = self.joined
        if joined and config.study_id != joined.config.study_id:
            raise Refusal(
                f"{self.folder} belongs to another study, and keeps that one's model. For this "
                "one, choose another out=."
            )

    def begin(self, config: StudyConfig, decoding: int, checksum_key: bytes) -> None:
        """Write study.json, which ties this folder to a study that is beginning or going on.

        Args:
            config: What the coordinator has sent about the study.
            decoding: The version of the rules by which the site read and split its images.
            checksum_key: The secret with which the site keys the checksums of its data.
        """
        awaits_model = True
        if before := self.joined:
            old, new = before.config.settings, config.settings
            is_extended = any(old.get(key) != new.get(key) for key in EXTENDABLE)
            awaits_model = before.awaits_model or is_extended
        joined = JoinedStudy(
            config=config,
            rules=self.rules,
            working_folder=os.getcwd(),
            decoding=decoding,
            checksum_key=checksum_key.hex(),
            awaits_model=awaits_model,
        )
        self._save(joined)

    def note_model(self, is_current: bool) -> None:
        """Record whether the folder's model is the one that the study has ended with."""
        joined = self.joined
        awaits_model = not is_current
        if joined and joined.awaits_model != awaits_model:
            self._save(joined.model_copy(update={"awaits_model": awaits_model}))

    def _save(self, joined: JoinedStudy) -> None:
        """Write study.json, which only its owner may read."""
        content = json.dumps({"format": FORMAT} | joined.model_dump(mode="json"), indent=1)
        write_bytes(self.folder / STUDY, content.encode(), private=True)

    def note_received(self, header: bytes, nbytes: int) -> None:
        """Add a received message, with that header and a total of `nbytes`, to messages.csv."""
        self._add_row("received", _subject_of(header), nbytes)

    def note_sent(self, request_header: bytes, header: bytes, payload: bytes = b"") -> None:
        """Add an answer to messages.csv before it is sent, and keep a copy if the rules ask.

        Args:
            request_header: The header of the message that it answers, which gives its kind.
            header: The answer's JSON.
            payload: The answer's arrays, as safetensors.
        """
        subject = _subject_of(request_header)
        if self.rules.keep_messages:
            self._keep_copy(subject, header, payload)
        self._add_row("sent", subject, len(header) + len(payload))

    def _keep_copy(self, subject: _Subject, header: bytes, payload: bytes) -> None:
        """Store an answer's header and payload in sent/, named by a serial number and subject."""
        if self._kept_messages is None:
            self._kept_messages = len(list((self.folder / SENT).glob("*.json")))
        self._kept_messages += 1
        words = ("".join(filter(str.isalnum, word)) for word in subject)
        stem = "-".join([f"{self._kept_messages:06d}", *filter(None, words)])
        if payload:
            write_bytes(self.folder / SENT / f"{stem}.safetensors", payload, durable=False)
        write_bytes(self.folder / SENT / f"{stem}.json", header, durable=False)

    def _add_row(self, direction: str, subject: _Subject, nbytes: int) -> None:
        """Append a message to messages.csv, and log it. `direction` is "sent" or "received"."""
        path = self.folder / MESSAGES
        rows: list[list[Any]] = []
        if not path.exists():
            rows.append(["time", "direction", *_Subject._fields, "bytes"])
        now = datetime.now(UTC).isoformat(timespec="seconds")
        rows.append([now, direction, *subject, nbytes])
        append_csv(path, rows)
        where = f" ({subject.stage}, round {subject.round})" if subject.stage else ""
        log.info("%-8s %s%s: %s", direction, subject.kind, where, size(nbytes))


def _subject_of(header: bytes) -> _Subject:
    """Read the kind, stage and round from a message's header, which may hold anything."""
    with suppress(ValueError, AttributeError, RecursionError):
        fields = json.loads(header)
        return _Subject(*(printable(str(fields.get(name, "")))[:50] for name in _Subject._fields))
    return _Subject("malformed", "", "")
