"""Many image files into the cache, with all that cannot be read reported together."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fednas.data.faults import listed
from fednas.data.files.cache import cache_file, cached_rows, file_stamps, is_sampling
from fednas.data.files.decode import Decoded, Unreadable, decode
from fednas.data.images import Pixels
from fednas.data.reader import Reader
from fednas.errors import FedNASError

MOST_THREADS = 8

log = logging.getLogger(__name__)


class _FaultsFound(Exception):
    """Abandons a pixel file that has holes."""


class FileReader(Reader):
    """A dataset with a file for each image."""

    skip_bad: bool = False
    bits: Annotated[int, Field(ge=8, le=16)] | None = None

    def decoded(self, files: Sequence[Path]) -> tuple[Pixels, np.ndarray]:
        """The pixels of the files that can be read, and the positions of those files."""
        stamps = file_stamps(files)
        # Only a full pass finds the bad files, so they are remembered, and tried first next time.
        memo = cache_file(self.name, stamps, ".bad.json")
        # A file of each depth that has been met, for a decoding that is interrupted.
        depths = cache_file(self.name, [stamps, self.bits], ".depths.json")
        suspects = _remembered(memo)
        if is_sampling():  # a sample would pass over most of the files that are missing
            suspects += [position for position, stamp in enumerate(stamps) if len(stamp) == 1]
        faults = {
            position: outcome.reason
            for position in suspects
            if isinstance(outcome := self._attempt(files[position]), Unreadable)
        }
        while True:
            kept = [position for position in range(len(files)) if position not in faults]
            report = listed([f"{files[p]}: {faults[p]}." for p in sorted(faults)], "  ")
            if faults and not (self.skip_bad and kept):
                skip = ", or skip them with dataset.skip_bad=true" if kept else ""
                raise FedNASError(
                    f"{len(faults):,} of the {len(files):,} images cannot be read:\n{report}\n"
                    f"Restore or remove them{skip}."
                )
            try:
                pixels = cached_rows(
                    self.name,
                    key=[[stamps[position] for position in kept], self.bits],
                    shape=(len(kept), 3, *self.size),
                    decode=partial(self._decode_all, files, kept, faults.__setitem__, depths),
                )
            except _FaultsFound:
                memo.write_text(json.dumps(sorted(faults)), encoding="ascii")
                continue
            if faults:
                log.warning("Skipped %s images that cannot be read:\n%s", len(faults), report)
            return pixels, np.array(kept)

    def _attempt(self, file: Path) -> Decoded | Unreadable:
        try:
            return decode(file, self.size, self.bits)
        except Unreadable as fault:
            return fault

    def _decode_all(
        self,
        files: Sequence[Path],
        kept: list[int],
        note_fault: Callable[[int, str], None],
        depths: Path,
        rows: range,
    ) -> Iterator[np.ndarray]:
        wanted, whole, by_bits = [kept[row] for row in rows], True, dict(_remembered(depths))
        with ThreadPool(min(MOST_THREADS, os.cpu_count() or 1)) as pool:
            outcomes = pool.imap(self._attempt, [files[position] for position in wanted])
            for position, outcome in zip(wanted, outcomes, strict=True):
                if isinstance(outcome, Unreadable):
                    note_fault(position, outcome.reason)
                    whole = False
                elif whole:
                    if outcome.bits and outcome.bits not in by_bits:
                        by_bits[outcome.bits] = str(files[position])
                        depths.write_text(json.dumps(list(by_bits.items())), encoding="ascii")
                    yield outcome.pixels
        if not whole:
            raise _FaultsFound
        if {12, 16} <= by_bits.keys():
            log.warning(
                "Some 16-bit files stay below 4,096 and were read as 12-bit data, such as %s, "
                "and others were not. If they are just dark, set dataset.bits=16.",
                by_bits[12],
            )


def _remembered(memo: Path) -> list[Any]:
    try:
        return json.loads(memo.read_bytes())
    except (OSError, ValueError):
        return []
