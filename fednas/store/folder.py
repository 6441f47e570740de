"""A run's folder: one run at a time, and only ever the same run."""

import json
import logging
import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from fednas.atomic import write_bytes
from fednas.errors import FedNASError
from fednas.secure.answerers import ANSWERERS
from fednas.site.storage import SITES
from fednas.store import migrate, stored
from fednas.store.checkpoint import Checkpoints
from fednas.store.files import reading, write_json, write_text
from fednas.store.identity import RECORDED, Identity
from fednas.store.stored import StoredRun

RECORD, LOCK, LEDGER = "run.json", ".lock", "private-rounds.json"
PROFILES = "profiles.json"  # of a real study's sites
CHECKPOINTS, EARLIER = "checkpoint", "earlier"
FINDINGS = (stored.RESULTS, stored.METRICS, stored.TIMES, stored.GENOTYPE, "report.html")
OUR_FILES = (*FINDINGS, stored.PARTITION, stored.CONFIG, LEDGER, PROFILES)
RESULT_FOLDERS = ("figures", "tables", "export")
OUR_FOLDERS = (CHECKPOINTS, SITES, ANSWERERS, EARLIER, *RESULT_FOLDERS)

log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.resume_command = path, f"fednas resume {shlex.quote(str(path))}"

    @property
    def holds_a_run(self) -> bool:
        """A damaged record counts. Another program's file of that name does not."""
        try:
            return "format" in json.loads((self.path / RECORD).read_bytes())
        except (FileNotFoundError, NotADirectoryError, TypeError):
            return False
        except (ValueError, RecursionError):
            return True

    @property
    def has_progress(self) -> bool:
        """A run that failed in its first round has nothing to protect from mended settings."""
        names = (CHECKPOINTS, EARLIER, *FINDINGS)
        return self.holds_a_run and any((self.path / name).exists() for name in names)

    @property
    def finished(self) -> bool:
        return (self.path / stored.RESULTS).is_file()

    def earlier(self) -> list[StoredRun]:
        """The results from before each extension."""
        return [StoredRun(each.parent) for each in self.path.glob(f"{EARLIER}/*/{stored.RESULTS}")]

    def checkpoints(self, name: str) -> Checkpoints:
        return Checkpoints(self.path / CHECKPOINTS / name)

    def all_checkpoints(self) -> list[Checkpoints]:
        return [Checkpoints(each) for each in (self.path / CHECKPOINTS).glob("*/")]

    def identity(self) -> Identity:
        with reading(path := self.path / RECORD, "Restore it, or use overwrite=true."):
            record = migrate.record(json.loads(path.read_bytes()), path)
            optional = {name: record[name] for name in record.keys() & RECORDED}
            required = {name: record[name] for name in ("content", "environment")}
            return Identity(StoredRun(self.path).config, **optional | required)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system holds the lock, and frees it when a run is killed."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = FileLock(self.path / LOCK, timeout=0).acquire()
        except Timeout:
            raise FedNASError(
                f"Another run is using {self.path}. Wait for it to end, or choose another out=."
            ) from None
        except OSError as error:
            cause = "it is a file" if os.path.isfile(self.path) else error.strerror
            message = f"Cannot write to {self.path}: {cause}. Choose another out=."
            raise FedNASError(message) from error
        with held:
            yield

    def refuse_another_run(self, identity: Identity, overwrite: bool) -> None:
        """Raise unless this run may use the folder. Writes nothing."""
        ours = {RECORD, *OUR_FILES, *OUR_FOLDERS} - {stored.PARTITION}  # a dry run leaves that
        taken = sorted(name for name in ours if (self.path / name).exists())
        if taken and not self.holds_a_run:
            raise FedNASError(
                f"{self.path} is no FedNAS run, and its {taken[0]} would be replaced. "
                "Choose another out=."
            )
        if overwrite or not self.has_progress:
            return
        if differences := identity.differences_from(before := self.identity()):
            raise FedNASError(
                f"{self.path} holds a different run:\n"
                + "".join(f"  {difference}\n" for difference in differences)
                + f"`{self.resume_command}` continues it with the settings and splits that it "
                "stored. For a new run, choose another out=, or discard that one with "
                "overwrite=true."
            )
        if not (identity.has_code_of(before) or identity.code_changed):
            raise FedNASError(
                f"Your own code has changed since {self.path} began. Choose another out=, or "
                "discard that run with overwrite=true. To train its remaining rounds with the new "
                f"code, which its results then say: {self.resume_command} --trust --changed-code"
            )

    def reuse(self, identity: Identity) -> bool:
        """Whether this very run is finished here. It needs no lock, and no right to write."""
        self.refuse_another_run(identity, overwrite=False)
        if not self.finished or identity.extends(before := self.identity()):
            return False
        for caution in identity.cautions_after(before):
            log.warning("%s", caution)
        return True

    def claim(self, identity: Identity, overwrite: bool) -> Identity:
        """Start, continue or extend the run, and give what is recorded of it.

        Each step may be cut short and done again.
        """
        self.refuse_another_run(identity, overwrite)
        if overwrite:
            self._remove(OUR_FILES, OUR_FOLDERS)
        if self.reuse(identity):
            return identity
        if self.has_progress:
            for caution in identity.cautions_after(before := self.identity()):
                log.warning("%s", caution)
            if self.finished:
                self._set_result_aside()
            for checkpoints in self.all_checkpoints():
                checkpoints.upgrade()
            identity = identity.continuing(before)
        else:
            identity = replace(identity, code_changed=False)
        record = {name: value for name in RECORDED if (value := getattr(identity, name))}
        write_json(self.path / RECORD, {"format": migrate.FORMAT} | record)
        config = yaml.safe_dump(identity.config, sort_keys=False, allow_unicode=True)
        write_text(self.path / stored.CONFIG, config)
        return identity

    def _set_result_aside(self) -> None:
        folders = (self.path / EARLIER / str(number) for number in count(1))
        aside = next(folder for folder in folders if not (folder / stored.RESULTS).exists())
        for name in RESULT_FOLDERS:
            if (self.path / name).is_dir():
                shutil.copytree(self.path / name, aside / name, dirs_exist_ok=True)
        for name in reversed(OUR_FILES):  # results.json last: it marks the copy as whole
            if (self.path / name).exists():
                write_bytes(aside / name, (self.path / name).read_bytes())
        self._remove(FINDINGS, RESULT_FOLDERS)
        log.info("The earlier result is kept in %s.", aside)

    def _remove(self, files: tuple[str, ...], folders: tuple[str, ...]) -> None:
        """results.json goes first, and config.yaml only after the checkpoints that it describes."""
        (self.path / stored.RESULTS).unlink(missing_ok=True)
        for name in folders:
            if (self.path / name).is_dir():
                shutil.rmtree(self.path / name)
        for name in files:
            (self.path / name).unlink(missing_ok=True)
