"""A lasting record of whose values each unmasked total held."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fednas.atomic import write_bytes
from fednas.errors import Damaged

ANSWERERS = "answerers"


@dataclass(frozen=True)
class AnswererLog:
    """The coordinator and every site keep one.

    A sum is asked for again after a kill. Unmasked over other sites, its two totals would differ
    by single sites' values.
    """

    folder: Path

    def get(self, stage: str, round: int, name: str) -> frozenset[int] | None:
        """Give the sites that were named for that sum, or None if it was never unmasked."""
        path = self._file(stage, round, name)
        if not path.exists():
            return None
        try:
            return frozenset(map(int, json.loads(path.read_bytes())["sites"]))
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(path, "Restore it: it keeps a sum from being opened twice.") from error

    def put(self, stage: str, round: int, name: str, sites: Iterable[int]) -> None:
        content = json.dumps({"format": 1, "sites": sorted(sites)})
        write_bytes(self._file(stage, round, name), content.encode())

    def _file(self, stage: str, round: int, name: str) -> Path:
        return self.folder / ANSWERERS / stage / f"{round}-{name}.json"
