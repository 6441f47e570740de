"""A record on disk of which sites' values were in each masked sum that has been unmasked.

Those sites are the sum's answerers. A sum is identified by its stage (the phase of the run), its
round, and its name within that round.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fednas.atomic import write_bytes
from fednas.errors import Damaged

ANSWERERS = "answerers"


@dataclass(frozen=True)
class AnswererLog:
    """The record in the folder of a run or of a site. The coordinator and every site keep one.

    After a kill, a sum is asked for again. If it were then unmasked over other sites, the
    difference of its two totals would show single sites' values.
    """

    folder: Path

    def get(self, stage: str, round: int, name: str) -> frozenset[int] | None:
        """Return the numbers of the sites in that sum, or None if it was never unmasked."""
        path = self._file(stage, round, name)
        if not path.exists():
            return None
        try:
            return frozenset(map(int, json.loads(path.read_bytes())["sites"]))
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(
                path, "Restore it from a backup: it protects single sites' values."
            ) from error

    def put(self, stage: str, round: int, name: str, sites: Iterable[int]) -> None:
        """Record that this sum is unmasked over the sites with those numbers."""
        content = json.dumps({"format": 1, "sites": sorted(sites)})
        write_bytes(self._file(stage, round, name), content.encode())

    def _file(self, stage: str, round: int, name: str) -> Path:
        """Return the path of the file that records that sum's sites."""
        return self.folder / ANSWERERS / stage / f"{round}-{name}.json"
