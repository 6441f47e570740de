"""Turns stored runs into a report: one HTML page, with its tables and figures as separate files.

A report needs only the runs' folders, and neither their data nor torch. A comparison is a group of
methods that were scored on the same test images, and becomes one section of the page.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from fednas.atomic import write_bytes
from fednas.errors import FedNASError
from fednas.report.comparison import Comparison, compare
from fednas.store.files import write_json
from fednas.store.report_files import PAGE, RECORD, checksums, recorded_checksums
from fednas.store.stored import StoredRun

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
        new, present = checksums(Path(draft)), checksums(out)
        replaceable = dict((recorded_checksums(out) | new.items()) & present.items())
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
