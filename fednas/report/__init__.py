"""Turns stored runs into a report: one HTML page, with its tables and figures as separate files.

A report needs only the runs' folders, and neither their data nor torch. A comparison is a group of
methods that were scored on the same test images, and becomes one section of the page.
"""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from fednas.atomic import write_bytes
from fednas.errors import FedNASError
from fednas.report.comparison import Comparison, compare
from fednas.store.files import write_json
from fednas.store.stored import StoredRun

PAGE = "report.html"
RECORD = ".report.json"  # the checksums of the files that reports wrote in this folder

log = logging.getLogger(__name__)


def write_report(
    comparisons: Sequence[Comparison], out: Path, left_out: Sequence[str] = ()
) -> None:
    """Write the page, the tables and the figures, and remove those of an earlier report.

    A file that the user made or edited is never replaced or removed.

    Args:
        comparisons: What `compare` returned.
        out: The folder to write in.
        left_out: A sentence for each run that has no result, shown at the top of the page.

    Raises:
        FedNASError: If the user's own file has the name of a new one. Nothing is written then.
    """
    from fednas.report.page import write_page  # matplotlib is slow to import

    with TemporaryDirectory(prefix="fednas-report-") as draft:
        write_page(comparisons, left_out, Path(draft, PAGE))
        new, present = _checksums(Path(draft)), _checksums(out)
        replaceable = dict((_recorded_checksums(out) | new.items()) & present.items())
        for name in new:
            if name in present and name not in replaceable:
                raise FedNASError(
                    f"{out / name} was edited, or was not written by FedNAS, and the new report "
                    "would replace it. Move it, or write the report elsewhere with "
                    "`fednas report DIR --out FOLDER`."
                )
        # Record the old and the new files, since an interrupted write leaves some of each.
        write_json(out / RECORD, {"format": 1, "files": sorted(replaceable.items() | new.items())})
        for name in replaceable.keys() - new.keys():
            (out / name).unlink()
        for name in new:
            write_bytes(out / name, Path(draft, name).read_bytes())


def ensure_report(run: StoredRun) -> None:
    """Write a report in a finished run's folder, unless it has one. A failure is only a warning."""
    try:
        if not (run.folder / PAGE).exists():
            write_report(compare([run]), run.folder)
    except Exception as error:
        log.warning("The run is saved, but not its report. `fednas report` tries again: %s", error)


def _checksums(folder: Path) -> dict[str, str]:
    """Hash the report's files in a folder, and return the hashes by relative path.

    The page comes last, so that it is written last and marks the report as complete.
    """
    paths = [*folder.glob("tables/*"), *folder.glob("figures/*"), folder / PAGE]
    return {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        for path in paths
        if path.is_file()
    }


def _recorded_checksums(folder: Path) -> set[tuple[str, str]]:
    """Read the (path, checksum) pairs that earlier reports recorded. A lost record has none."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
        return {(name, digest) for name, digest in record["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return set()
