"""Removes from the cache what was made from earlier states of the user's own data.

Each dataset has a folder, and in it one for each state of its files: a generation. A process
holds a lock file, its lease, in the generation that it read last, so that no other process removes
that during a run.
"""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fednas.data.files.cache import cache_file, cache_folder, key_tag, locked

FOLDER = "own"
ROOT_FILE = "root"  # in a dataset's folder: it holds the path of the original data
LEASE = ".lease"

_leases: list[FileLock] = []  # at most one


def claim_generation(kind: str, source: Path | str, state: object) -> str:
    """Claim the cache's folder for this state of a dataset, and remove those that it supersedes.

    What was made from a dataset that no longer exists is removed too.

    Args:
        kind: Keeps apart different uses of one source.
        source: The dataset's file or folder, or else its name.
        state: Anything JSON-able that changes when the dataset does.

    Returns:
        The folder, relative to the cache, to put in front of the name of a `cache_file`.
    """
    address = os.path.abspath(source) if isinstance(source, Path) else source
    dataset = cache_file(f"{FOLDER}/{kind}", address, "")
    generation = dataset / key_tag(state)
    # A prepared cache may be read-only.
    with suppress(OSError), locked(dataset.parent / "generations.lock"):
        while _leases:
            _leases.pop().release()
        generation.mkdir(parents=True, exist_ok=True)
        if isinstance(source, Path):
            (dataset / ROOT_FILE).write_bytes(os.fsencode(address))
        for folder in [path for path in dataset.iterdir() if path.is_dir()]:
            if not _is_in_use(folder) and folder != generation:
                shutil.rmtree(folder, ignore_errors=True)
        lease = FileLock(generation / f"{uuid.uuid4().hex}{LEASE}", thread_local=False)
        lease.acquire()
        _leases.append(lease)
        _remove_orphans(dataset.parent)
    return generation.relative_to(cache_folder()).as_posix()


def _remove_orphans(datasets_folder: Path) -> None:
    """Delete the cache's folder of every dataset whose original is gone, unless it is in use."""
    for root_file in list(datasets_folder.glob(f"*/{ROOT_FILE}")):
        if os.path.exists(root_file.read_bytes()):
            continue
        generations = (folder for folder in root_file.parent.iterdir() if folder.is_dir())
        if not any(map(_is_in_use, generations)):
            shutil.rmtree(root_file.parent, ignore_errors=True)


def _is_in_use(generation: Path) -> bool:
    """Tell whether a running process holds a lease in this folder, and delete stale leases."""
    for lease in list(generation.glob(f"*{LEASE}")):
        try:
            with FileLock(lease, timeout=0):
                pass
        except Timeout:
            return True
        lease.unlink(missing_ok=True)
    return False
