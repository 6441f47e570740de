"""Moving a drafted report into its folder. Only files that an earlier report wrote are replaced."""

import hashlib
import json
from pathlib import Path

from fednas.errors import FedNASError
from fednas.store.files import require_format, write_bytes, write_json

FORMAT = 1
PAGE = "report.html"
TABLES = "tables"
FIGURES = "figures"
RECORD = ".report.json"  # the checksums of what reports wrote here


def put_in_place(draft: Path, out: Path) -> None:
    new = {name: _checksum(draft / name) for name in _names(draft)}
    present = {name: _checksum(out / name) for name in _names(out)}
    ours = _recorded(out) | set(new.items())
    for name in new:
        if name in present and (name, present[name]) not in ours:
            raise FedNASError(
                f"{out / name} is not as a FedNAS report left it, and would be replaced. "
                "Move it, or write the report elsewhere with `fednas report DIR --out FOLDER`."
            )
    earlier = ours & set(present.items())
    _record(out, earlier | set(new.items()))  # both, in case this is cut short
    for name, _ in earlier:
        if name not in new:
            (out / name).unlink()
    for name in new:
        write_bytes(out / name, (draft / name).read_bytes())
    _record(out, set(new.items()))


def _names(folder: Path) -> list[str]:
    """The page comes last: it marks the report as whole."""
    paths = [*folder.glob(f"{TABLES}/*"), *folder.glob(f"{FIGURES}/*"), folder / PAGE]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _recorded(out: Path) -> set[tuple[str, str]]:
    try:
        record = json.loads((out / RECORD).read_bytes())
        require_format(record["format"], FORMAT, out / RECORD)
        return {(name, checksum) for name, checksum in record["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def _record(out: Path, files: set[tuple[str, str]]) -> None:
    write_json(out / RECORD, {"format": FORMAT, "files": sorted(files)})
