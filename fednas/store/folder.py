"""A run's folder: one run at a time, and only ever the same run."""

import json
import logging
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from fednas.atomic import write_bytes
from fednas.errors import FedNASError
from fednas.site.storage import SITES
from fednas.store import migrate, stored
from fednas.store.checkpoint import Checkpoints
from fednas.store.files import write_json, write_text
from fednas.store.identity import Identity
from fednas.store.stored import StoredRun

RECORD = "run.json"
LOCK = ".lock"
CHECKPOINTS = "checkpoint"
EARLIER = "earlier"
LEDGER = "private-rounds.json"
PROFILES = "profiles.json"  # of a real study's sites
OPTIONAL = ("code", "code_changed", "noise_key", "origin", "working_folder")  # in the record
FINDINGS = (stored.RESULTS, stored.METRICS, stored.TIMES, stored.GENOTYPE, "report.html")
OUR_FILES = (*FINDINGS, stored.PARTITION, stored.CONFIG, LEDGER, PROFILES)
RESULT_FOLDERS = ("figures", "tables", "export")
OUR_FOLDERS = (CHECKPOINTS, SITES, EARLIER, *RESULT_FOLDERS)

log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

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
    def finished(self) -> bool:
        return (self.path / stored.RESULTS).is_file()

    @property
    def has_progress(self) -> bool:
        """A run that failed in its first round has nothing to protect from mended settings."""
        return any((self.path / name).exists() for name in (CHECKPOINTS, EARLIER, *FINDINGS))

    def checkpoints(self, name: str) -> Checkpoints:
        return Checkpoints(self.path / CHECKPOINTS / name)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system holds the lock, and frees it when a run is killed."""
        lock = FileLock(self.path / LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise FedNASError(
                f"Another run is using {self.path}. Wait for it to end, or choose another out=."
            ) from None
        except OSError as error:
            cause = "it is a file" if os.path.isfile(self.path) else error.strerror
            raise FedNASError(
                f"Cannot write to {self.path}: {cause}. Choose another out=."
            ) from error
        try:
            yield
        finally:
            lock.release()

    def refuse_another_run(self, identity: Identity, overwrite: bool) -> None:
        """Raise unless this run may use the folder. Writes nothing."""
        if not self.holds_a_run:
            ours = {RECORD, *OUR_FILES, *OUR_FOLDERS} - {stored.PARTITION}  # a dry run leaves that
            if taken := sorted(name for name in ours if (self.path / name).exists()):
                raise FedNASError(
                    f"{self.path} is no FedNAS run, and its {taken[0]} would be replaced. "
                    "Choose another out=."
                )
            return
        if overwrite:
            return
        resume, before = f"fednas resume {shlex.quote(str(self.path))}", self.identity()
        if differences := identity.differences_from(before):
            raise FedNASError(
                f"{self.path} holds a different run:\n"
                + "".join(f"  {difference}\n" for difference in differences)
                + f"`{resume}` continues it with the settings and splits that it stored. For a "
                "new run, choose another out=, or discard that one with overwrite=true."
            )
        if not (identity.has_code_of(before) or identity.code_changed):
            raise FedNASError(
                f"Your own code has changed since {self.path} began. Choose another out=, or "
                f"discard that run with overwrite=true. To train its remaining rounds with the new "
                f"code, which its results then say: {resume} --trust --changed-code"
            )

    def claim(self, identity: Identity, overwrite: bool) -> None:
        """Start, continue or extend the run. Each step may be cut short and done again."""
        self.refuse_another_run(identity, overwrite)
        if self.holds_a_run and overwrite:
            self._clear()
        elif self.has_progress:
            self._continue_as(identity)
            return
        self._write_record(replace(identity, code_changed=False))
        self._write_config(identity.config)

    def reuse(self, identity: Identity) -> bool:
        """Whether this very run is finished here. It needs no lock, and no right to write."""
        if not (self.holds_a_run and self.finished):
            return False
        self.refuse_another_run(identity, overwrite=False)
        if set(identity.raised_from(before := self.identity())) & identity.totals.keys():
            return False
        self._warn_of_changes(before, identity)
        return True

    def identity(self) -> Identity:
        path = self.path / RECORD
        if not self.has_progress:
            return Identity({})
        try:
            record = migrate.record(json.loads(path.read_bytes()), path)
            config, optional = StoredRun(self.path).config, record.keys() & OPTIONAL
            given = {name: record[name] for name in optional}
            return Identity(config, record["content"], record["environment"], **given)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise FedNASError(f"{path} is damaged. Restore it, or use overwrite=true.") from error

    def _continue_as(self, identity: Identity) -> None:
        before = self.identity()
        self._warn_of_changes(before, identity)
        if set(identity.raised_from(before)) & identity.totals.keys():
            self._set_result_aside()
        if self.finished:
            return
        for stage in (self.path / CHECKPOINTS).glob("*/"):
            self.checkpoints(stage.name).upgrade(self.path)
        changed = before.code_changed or not identity.has_code_of(before)
        self._write_record(replace(before, code=identity.code, code_changed=changed))
        self._write_config(identity.config)

    def _write_record(self, identity: Identity) -> None:
        record: dict[str, Any] = {"content": identity.content, "environment": identity.environment}
        record |= {name: value for name in OPTIONAL if (value := getattr(identity, name))}
        write_json(self.path / RECORD, {"format": migrate.FORMAT} | record)

    def _warn_of_changes(self, before: Identity, identity: Identity) -> None:
        for change in identity.environment_changes_from(before):
            log.warning("This run began with %s, so its bits may differ.", change)
        for key in identity.raised_from(before):
            if key not in identity.totals:
                used = " and ".join(identity.totals)
                log.warning("Raising %s changes nothing: this run goes by %s.", key, used)
        for schedule in identity.stretched_from(before):
            log.warning(
                "%s depends on the number of rounds. Rounds that have run followed the shorter "
                "schedule, so the result will differ from that of a new run of this length.",
                schedule,
            )

    def _write_config(self, config: Mapping[str, Any]) -> None:
        text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        write_text(self.path / stored.CONFIG, text)

    def _set_result_aside(self) -> None:
        if not self.finished:
            return
        folders = (self.path / EARLIER / str(number) for number in count(1))
        aside = next(folder for folder in folders if not (folder / stored.RESULTS).exists())
        made = [self.path / name for name in RESULT_FOLDERS if (self.path / name).is_dir()]
        for folder in made:
            shutil.copytree(folder, aside / folder.name, dirs_exist_ok=True)
        for name in reversed(OUR_FILES):  # results.json last: it marks the copy as whole
            if (self.path / name).exists():
                write_bytes(aside / name, (self.path / name).read_bytes())
        for name in FINDINGS:
            (self.path / name).unlink(missing_ok=True)
        for folder in made:
            shutil.rmtree(folder)
        log.info("The earlier result is kept in %s.", aside)

    def _clear(self) -> None:
        """Remove what FedNAS wrote, and nothing else."""
        (self.path / stored.RESULTS).unlink(missing_ok=True)
        for name in OUR_FOLDERS:
            if (self.path / name).exists():
                shutil.rmtree(self.path / name)
        for name in OUR_FILES:
            (self.path / name).unlink(missing_ok=True)
