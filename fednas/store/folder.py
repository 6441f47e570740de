"""Guards a run's folder, so that it holds one run, and only one process writes to it at a time.

An `Identity` is all that a run is made from: its settings, and checksums of its data and code. The
folder records it in run.json and config.yaml. A later command may continue the run, or extend it
with more rounds, only if its identity matches. An extended run's old results move to `earlier/`.
"""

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
from fednas.store import migrate, report_files, stored
from fednas.store.checkpoint import Checkpoints
from fednas.store.files import reading, write_json, write_text
from fednas.store.identity import RECORDED, Identity
from fednas.store.stored import EXPORT, StoredRun

RECORD = "run.json"
LOCK = ".lock"
LEDGER = "private-rounds.json"  # counts the rounds that have spent privacy
PROFILES = "profiles.json"  # of a real study's sites
CHECKPOINTS = "checkpoint"
EARLIER = "earlier"
RESULT_FILES = (stored.RESULTS, stored.METRICS, stored.TIMES, stored.GENOTYPE, report_files.PAGE)
OUR_FILES = (*RESULT_FILES, stored.PARTITION, stored.CONFIG, LEDGER, PROFILES)
RESULT_FOLDERS = (*report_files.FOLDERS, EXPORT)
OUR_FOLDERS = (CHECKPOINTS, SITES, ANSWERERS, EARLIER, EXPORT)  # which overwriting deletes whole

log = logging.getLogger(__name__)


class RunFolder:
    """The folder in which a run is stored, or is to be."""

    def __init__(self, path: Path) -> None:
        """Refer to the folder at `path`, which need not exist. Nothing is read or written yet."""
        self.path = path
        self.resume_command = f"fednas resume {shlex.quote(str(path))}"

    @property
    def holds_a_run(self) -> bool:
        """Whether the folder has a run.json: even a damaged one, but not another program's."""
        try:
            return "format" in json.loads((self.path / RECORD).read_bytes())
        except (FileNotFoundError, NotADirectoryError, TypeError):
            return False
        except (ValueError, RecursionError):
            return True

    @property
    def has_progress(self) -> bool:
        """Whether the folder holds a run with checkpoints or results.

        A run that failed in its first round has neither, so corrected settings may replace it.
        """
        names = (CHECKPOINTS, EARLIER, *RESULT_FILES)
        return self.holds_a_run and any((self.path / name).exists() for name in names)

    @property
    def finished(self) -> bool:
        """Whether the run has ended and written its results.json."""
        return (self.path / stored.RESULTS).is_file()

    def earlier(self) -> list[StoredRun]:
        """List the run's kept results from before each time that it was given more rounds."""
        return [StoredRun(file.parent) for file in self.path.glob(f"{EARLIER}/*/{stored.RESULTS}")]

    def checkpoints(self, name: str) -> Checkpoints:
        """Return the checkpoints of one phase, by the name of their folder, such as "search"."""
        return Checkpoints(self.path / CHECKPOINTS / name)

    def all_checkpoints(self) -> list[Checkpoints]:
        """List the checkpoints of every phase that has a folder."""
        return [Checkpoints(folder) for folder in (self.path / CHECKPOINTS).glob("*/")]

    def identity(self) -> Identity:
        """Load the identity that the stored run has recorded. Raises `Damaged` if that fails."""
        path = self.path / RECORD
        with reading(path, "Restore it, or use overwrite=true."):
            record = migrate.record(json.loads(path.read_bytes()), path)
            optional = {name: record[name] for name in record.keys() & RECORDED}
            required = {name: record[name] for name in ("content", "environment")}
            return Identity(StoredRun(self.path).config, **optional | required)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder if need be, and hold its lock, or raise an error if another run does.

        The operating system holds the lock, and so frees it when a run is killed.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / LOCK, timeout=0).acquire()
        except Timeout:
            raise FedNASError(
                f"Another run is using {self.path}. Wait for it to end, or choose another out=."
            ) from None
        except OSError as error:
            cause = "it is a file" if os.path.isfile(self.path) else error.strerror
            message = f"Cannot write to {self.path}: {cause}. Choose another out=."
            raise FedNASError(message) from error
        with lock:
            yield

    def refuse_another_run(self, identity: Identity, overwrite: bool) -> None:
        """Raise an error if the folder holds a different run, or files that a run would replace.

        Nothing is written.

        Args:
            identity: That of the run that wants to use the folder.
            overwrite: Whether a stored run may be discarded. Other programs' files never are.
        """
        our_names = {RECORD, *OUR_FILES, *OUR_FOLDERS, *RESULT_FOLDERS}
        our_names.remove(stored.PARTITION)  # a dry run leaves that behind
        taken = sorted(name for name in our_names if (self.path / name).exists())
        if taken and not self.holds_a_run:
            raise FedNASError(
                f"{self.path} is not a FedNAS run, and its {taken[0]} would be replaced. "
                "Choose another out=."
            )
        if overwrite or not self.has_progress:
            return
        recorded = self.identity()
        differences = identity.differences_from(recorded)
        if differences:
            raise FedNASError(
                f"{self.path} holds a different run:\n"
                + "".join(f"  {difference}\n" for difference in differences)
                + f"`{self.resume_command}` continues it with the settings and splits that it "
                "stored. For a new run, choose another out=, or discard that one with "
                "overwrite=true."
            )
        if not (identity.has_code_of(recorded) or identity.code_changed):
            raise FedNASError(
                f"Your own code has changed since {self.path} began. Choose another out=, or "
                "discard that run with overwrite=true. To train its remaining rounds with the new "
                "code, and note that in its results, run: "
                f"{self.resume_command} --trust --changed-code"
            )

    def reuse(self, identity: Identity) -> bool:
        """Tell whether the run with that identity is finished here, so that its results serve.

        It raises an error if the folder holds a different run, and logs any warnings about reusing
        it. It needs no lock, and no right to write.
        """
        self.refuse_another_run(identity, overwrite=False)
        if not self.finished:
            return False
        recorded = self.identity()
        if identity.extends(recorded):
            return False
        for warning in identity.warnings_on_continuing(recorded):
            log.warning("%s", warning)
        return True

    def claim(self, identity: Identity, overwrite: bool) -> Identity:
        """Prepare the folder to start, continue or extend a run, and record that run's identity.

        Each step may be cut short by a crash, and done again.

        Args:
            identity: That of the command that is being run.
            overwrite: Whether to delete a stored run first.

        Returns:
            The identity as it is recorded, with what a continued run keeps from its start.
        """
        self.refuse_another_run(identity, overwrite)
        if overwrite:
            self._remove(OUR_FILES, OUR_FOLDERS)
            report_files.remove_unedited(self.path)
        if self.reuse(identity):
            return identity
        if self.has_progress:
            recorded = self.identity()
            for warning in identity.warnings_on_continuing(recorded):
                log.warning("%s", warning)
            if self.finished:
                self._set_result_aside()
            for checkpoints in self.all_checkpoints():
                checkpoints.upgrade()
            identity = identity.continuing(recorded)
        else:
            identity = replace(identity, code_changed=False)
        record = {name: getattr(identity, name) for name in RECORDED if getattr(identity, name)}
        write_json(self.path / RECORD, {"format": migrate.FORMAT} | record)
        config = yaml.safe_dump(identity.config, sort_keys=False, allow_unicode=True)
        write_text(self.path / stored.CONFIG, config)
        return identity

    def _set_result_aside(self) -> None:
        """Move a finished run's results to the next free `earlier/N`, before it is extended."""
        folders = (self.path / EARLIER / str(number) for number in count(1))
        aside = next(folder for folder in folders if not (folder / stored.RESULTS).exists())
        for name in RESULT_FOLDERS:
            if (self.path / name).is_dir():
                shutil.copytree(self.path / name, aside / name, dirs_exist_ok=True)
        for name in reversed(OUR_FILES):  # results.json last: it marks the copy as whole
            if (self.path / name).exists():
                write_bytes(aside / name, (self.path / name).read_bytes())
        self._remove(RESULT_FILES, RESULT_FOLDERS)
        log.info("The earlier result is kept in %s.", aside)

    def _remove(self, files: tuple[str, ...], folders: tuple[str, ...]) -> None:
        """Delete the files and folders of those names from the run's folder, and its results.json.

        The order makes a crash harmless: results.json goes first, and config.yaml only after the
        checkpoints that it describes.
        """
        (self.path / stored.RESULTS).unlink(missing_ok=True)
        for name in folders:
            if (self.path / name).is_dir():
                shutil.rmtree(self.path / name)
        for name in files:
            (self.path / name).unlink(missing_ok=True)
