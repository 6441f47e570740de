"""What a site tells its operator, and keeps in its folder: the study's terms, and every message."""

import json
import logging
import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from fednas.console import console, printable, size
from fednas.errors import Damaged, FedNASError
from fednas.store.files import append_csv, write_json
from fednas.store.identity import EXTENDABLE
from fednas.store.stored import CONFIG
from fednas.study.wire import Refusal, Rules, StudyConfig

STUDY, MESSAGES, CARD = "study.json", "messages.csv", "model.json"
COLUMNS = ("kind", "stage", "round")
LEAVES = (
    "What leaves this site: its class names, its images' counts by class, and checksums; the "
    "tensors that it trains, but for those in keep_local, with its mean loss; where heads are "
    "solved, sums of its images' features; and counts of right and wrong answers. No image and no "
    "file's name leaves, nor any sum over fewer than {fewest} images. {log} lists every message."
)

log = logging.getLogger(__name__)


@dataclass
class Records:
    folder: Path
    rules: Rules
    _shown: object = None

    @property
    def has_begun(self) -> bool:
        return (self.folder / STUDY).exists()

    @property
    def has_model(self) -> bool:
        return self.has_begun and (self.folder / CARD).exists()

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

    def agree(self, terms: StudyConfig) -> None:
        """Show the terms. Once its study has begun, a folder serves no other."""
        if terms.settings != self._shown:
            self._shown = terms.settings
            pairs = (
                f"{k}={json.dumps(v, separators=(',', ':'))}" for k, v in terms.settings.items()
            )
            leaves = LEAVES.format(fewest=self.rules.fewest, log=self.folder / MESSAGES)
            for text in (printable("The study's settings: " + " ".join(pairs)), leaves):
                console.print(
                    textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False) + "\n"
                )
        if self.has_begun:
            before = stored_study(self.folder)[0].settings
            keys = (before.keys() | terms.settings.keys()) - {*EXTENDABLE}
            if changed := sorted(key for key in keys if before.get(key) != terms.settings.get(key)):
                raise Refusal(
                    f"{self.folder} belongs to a study with another {changed[0]:.80}. For this "
                    "one, choose another out=."
                )
        if terms.seat and terms.seat.sha256:
            own = {"rules": self.rules.model_dump(), "working_folder": os.getcwd()}
            write_json(self.folder / STUDY, {"format": 1, "terms": terms.model_dump(), **own})

    def note(self, direction: str, envelope: bytes, count: int) -> None:
        """A message, by the letter that it is or that it answers."""
        about = ["malformed", "", ""]
        with suppress(ValueError, AttributeError, RecursionError):
            fields = json.loads(envelope)
            about = [printable(str(fields.get(name, "")))[:50] for name in COLUMNS]
        path, now = self.folder / MESSAGES, datetime.now(UTC).isoformat(timespec="seconds")
        head = [] if path.exists() else [["time", "direction", *COLUMNS, "bytes"]]
        append_csv(path, [*head, [now, direction, *about, count]])
        where = f" ({about[1]}, round {about[2]})" * bool(about[1])
        log.info("%-8s %s%s: %s", direction, about[0], where, size(count))


def stored_study(folder: Path) -> tuple[StudyConfig, Rules, str]:
    """With the folder that the site's relative paths start from."""
    try:
        fields = json.loads((folder / STUDY).read_bytes())
        terms, rules = (
            StudyConfig.model_validate(fields["terms"]),
            Rules.model_validate(fields["rules"]),
        )
        return terms, rules, fields["working_folder"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(folder / STUDY, "Restore it, or choose another out=.") from error
