"""Tables, figures and one page from stored runs. It needs neither the data nor torch."""

import logging
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from fednas.report.comparison import compare
from fednas.report.install import PAGE, put_in_place
from fednas.report.options import DEFAULTS, ReportOptions
from fednas.store.stored import StoredRun

__all__ = ["PAGE", "ensure_report", "write_report"]

log = logging.getLogger(__name__)


def write_report(
    runs: Sequence[StoredRun],
    out: Path,
    left_out: Sequence[str] = (),
    options: ReportOptions = DEFAULTS,
) -> None:
    """Write report.html, tables/ and figures/. `left_out` says which runs have no result."""
    from fednas.report.page import write_page  # matplotlib is slow to import

    with TemporaryDirectory(prefix="fednas-report-") as draft:
        write_page(compare(runs, options), left_out, Path(draft))
        put_in_place(Path(draft), Path(out))


def ensure_report(run: StoredRun) -> None:
    """Give a run that has ended its own report, unless it has one. A failure is only a warning."""
    if (run.folder / PAGE).exists():
        return
    try:
        write_report([run], run.folder)
    except Exception as error:
        log.warning(
            "The run is saved, but its report is not. `fednas report` tries again: %s", error
        )
