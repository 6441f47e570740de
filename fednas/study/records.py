"""What a site keeps in its folder about a study: what it agreed to, and every message."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from fednas.atomic import write_bytes
from fednas.console import printable, size
from fednas.errors import Damaged, FedNASError, Refusal
from fednas.options import Options
from fednas.store import migrate
from fednas.store.files import append_csv
from fednas.store.identity import EXTENDABLE
from fednas.store.stored import CONFIG
from fednas.study.wire import Rules, StudyConfig

STUDY, MESSAGES, SENT, CARD = "study.json", "messages.csv", "sent", "model.json"
FORMAT = 2
COLUMNS = ("kind", "stage", "round")

log = logging.getLogger(__name__)


class JoinedStudy(Options):
    """A study that has begun, as this site's study.json has it."""

    config: StudyConfig
    rules: Rules
    working_folder: str  # that the site's relative paths start from
    decoding: int  # the version of the rules by which it read and split its images
    checksum_key: str | None = None  # a copy, so that the folder can move to another machine
    awaits_model: bool = False  # whether the study has gone on since the model in this folder

    @classmethod
    def of(cls, folder: Path) -> Self:
        path = folder / STUDY
        try:
            fields = json.loads(path.read_bytes())
            migrate.require_format(fields.pop("format"), (1, FORMAT), path)
            return cls.model_validate(migrate.joined_study(fields))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damaged(path, "Restore it, or choose another out=.") from error


@dataclass
class Records:
    folder: Path
    rules: Rules
    _kept_messages: int | None = None

    @property
    def joined(self) -> JoinedStudy | None:
        return JoinedStudy.of(self.folder) if self.has_begun else None

    @property
    def has_begun(self) -> bool:
        return (self.folder / STUDY).exists()

    @property
    def has_model(self) -> bool:
        """Whether the folder holds the study's model, and not one from before an extension."""
        joined = self.joined
        return bool(joined and not joined.awaits_model and (self.folder / CARD).exists())

    @contextmanager
    def locked(self) -> Iterator[None]:
        foreign = (CONFIG,) if self.has_begun else (CONFIG, CARD, "model.safetensors")
        if taken := [name for name in foreign if (self.folder / name).exists()]:
            raise FedNASError(f"{self.folder} holds another run's {taken[0]}. Choose another out=.")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.folder / ".lock").acquire(timeout=0)
        except Timeout:
            raise FedNASError(f"Another run is using {self.folder}. Choose another out=.") from None
        with lock:
            yield

    def require_acceptable(self, config: StudyConfig) -> None:
        """Refuse a study that the operator has not allowed, or that this folder does not serve."""
        if not self.rules.allow_plain and not config.secure:
            raise Refusal(
                "This study has no secure aggregation, so its coordinator would read this site's "
                "own updates and sums. Ask for secure_aggregation=true, or accept that with "
                "--allow-plain."
            )
        if not self.rules.allow_plain and config.settings.get("privacy.repeatable"):
            raise Refusal(
                "This study has privacy.repeatable=true, so its seed gives away the rotation of "
                "features and any noise. Ask for a study without it, or accept that with "
                "--allow-plain."
            )
        if (joined := self.joined) is None:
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
                f"This site began the study with --min-images {joined.rules.min_images}, which the "
                "coordinator plans its sums by. Give that again."
            )

    def require_same_study(self, config: StudyConfig) -> None:
        if (joined := self.joined) and config.study_id != joined.config.study_id:
            raise Refusal(
                f"{self.folder} belongs to another study, and keeps that one's model. For this "
                "one, choose another out=."
            )

    def begin(self, config: StudyConfig, decoding: int, checksum_key: bytes) -> None:
        """Tie this folder to that study."""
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
        if (joined := self.joined) and joined.awaits_model == is_current:
            self._save(joined.model_copy(update={"awaits_model": not is_current}))

    def _save(self, joined: JoinedStudy) -> None:
        content = json.dumps({"format": FORMAT} | joined.model_dump(mode="json"), indent=1)
        write_bytes(self.folder / STUDY, content.encode(), private=True)

    def note_received(self, header: bytes, count: int) -> None:
        self._note("received", _about(header), count)

    def note_sent(self, asked_by: bytes, header: bytes, payload: bytes = b"") -> None:
        """Log an answer before it leaves, under the header of the message that asked for it."""
        about = _about(asked_by)
        if self.rules.keep_messages:
            self._keep(about, header, payload)
        self._note("sent", about, len(header) + len(payload))

    def _keep(self, about: list[str], header: bytes, payload: bytes) -> None:
        if self._kept_messages is None:
            self._kept_messages = len(list((self.folder / SENT).glob("*.json")))
        self._kept_messages += 1
        words = ("".join(filter(str.isalnum, word)) for word in about)
        stem = "-".join([f"{self._kept_messages:06d}", *filter(None, words)])
        if payload:
            write_bytes(self.folder / SENT / f"{stem}.safetensors", payload, durable=False)
        write_bytes(self.folder / SENT / f"{stem}.json", header, durable=False)

    def _note(self, direction: str, about: list[str], count: int) -> None:
        path, now = self.folder / MESSAGES, datetime.now(UTC).isoformat(timespec="seconds")
        head: list[list[Any]] = [] if path.exists() else [["time", "direction", *COLUMNS, "bytes"]]
        append_csv(path, [*head, [now, direction, *about, count]])
        kind, stage, round = about
        where = f" ({stage}, round {round})" if stage else ""
        log.info("%-8s %s%s: %s", direction, kind, where, size(count))


def _about(header: bytes) -> list[str]:
    with suppress(ValueError, AttributeError, RecursionError):
        fields = json.loads(header)
        return [printable(str(fields.get(name, "")))[:50] for name in COLUMNS]
    return ["malformed", "", ""]
