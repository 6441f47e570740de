"""With `out` unset, a longer run starts from a copy of a shorter one's checkpoints.

That happens only where it gives the bits of a new run, so it changes nothing but the time taken.
"""

import glob
import logging
import shutil
from contextlib import suppress

from fednas.errors import FedNASError
from fednas.store.files import PARTIAL
from fednas.store.folder import CHECKPOINTS, RunFolder
from fednas.store.identity import EXTENDABLE, Identity
from fednas.store.stored import StoredRun

log = logging.getLogger(__name__)


def take_head_start(folder: RunFolder, identity: Identity) -> None:
    """`folder` is claimed, and named by `folder_name`."""
    target = folder.path / CHECKPOINTS
    if target.exists():
        return
    partial = target.with_name(CHECKPOINTS + PARTIAL)
    for shorter in _shorter_runs(folder, identity):
        shutil.rmtree(partial, ignore_errors=True)
        # One that is in use, or cannot be copied, is passed over.
        with suppress(FedNASError, OSError), shorter.locked():
            shutil.copytree(shorter.path / CHECKPOINTS, partial)
            partial.rename(target)
            log.info("Extending a copy of %s.", shorter.path)
            return
    shutil.rmtree(partial, ignore_errors=True)


def _shorter_runs(folder: RunFolder, identity: Identity) -> list[RunFolder]:
    """Longest first."""
    family = glob.escape(folder.path.name.rpartition("-")[0])
    lengths = {}
    for path in set(folder.path.parent.glob(f"{family}-*")) - {folder.path}:
        other = RunFolder(path)
        with suppress(FedNASError, OSError):
            before = other.identity()
            diverged = other.finished and StoredRun(path).results["status"] == "diverged"
            if before.config and not diverged and _leads_to(before, identity):
                lengths[other] = [before.setting(key) for key in EXTENDABLE]
    return sorted(lengths, key=lengths.__getitem__, reverse=True)


def _leads_to(before: Identity, identity: Identity) -> bool:
    return not (
        identity.differences_from(before)
        or identity.environment_changes_from(before)
        or identity.stretched_from(before)
    )
