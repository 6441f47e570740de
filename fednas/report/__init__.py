"""Tables, figures and one page from stored runs. It needs neither the data nor torch."""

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
RECORD = ".report.json"  # the checksums of what reports wrote here

log = logging.getLogger(__name__)


def write_report(tables: Sequence[Comparison], out: Path, left_out: Sequence[str] = ()) -> None:
    """Replaces only what a report wrote. `left_out` says which runs have no result."""
    from fednas.report.page import write_page  # matplotlib is slow to import

    with TemporaryDirectory(prefix="fednas-report-") as draft:
        write_page(tables, left_out, Path(draft, PAGE))
        new, present = _checksums(Path(draft)), _checksums(out)
        ours = (_recorded(out) | new.items()) & present.items()
        if others := [name for name in new if name in present.keys() - dict(ours).keys()]:
            raise FedNASError(
                f"{out / others[0]} is not as a FedNAS report left it, and would be replaced. "
                "Move it, or write the report elsewhere with `fednas report DIR --out FOLDER`."
            )
        # Both, in case this is cut short.
        write_json(out / RECORD, {"format": 1, "files": sorted(ours | new.items())})
        for name in dict(ours).keys() - new.keys():
            (out / name).unlink()
        for name in new:
            write_bytes(out / name, Path(draft, name).read_bytes())


def ensure_report(run: StoredRun) -> None:
    """Give a run that has ended its own report, unless it has one. A failure is only a warning."""
    try:
        if not (run.folder / PAGE).exists():
            write_report(compare([run]), run.folder)
    except Exception as error:
        log.warning("The run is saved, but not its report. `fednas report` tries again: %s", error)


def _checksums(folder: Path) -> dict[str, str]:
    """The page comes last: it marks the report as whole."""
    paths = filter(
        Path.is_file, [*folder.glob("tables/*"), *folder.glob("figures/*"), folder / PAGE]
    )
    return {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        for path in paths
    }


def _recorded(out: Path) -> set[tuple[str, str]]:
    try:
        return {(name, digest) for name, digest in json.loads((out / RECORD).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return set()
