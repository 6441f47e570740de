"""Many image files into the cache, with all that cannot be read reported together."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fednas.data.faults import listed, warn
from fednas.data.files.cache import SAMPLE, cache_file, cached_rows, file_stamps, is_sampling
from fednas.data.files.decode import MISSING, Decoded, Source, Unreadable, decode, extent
from fednas.data.files.progress import with_progress
from fednas.data.files.scale import Decoding, Extent, measure
from fednas.data.images import Pixels
from fednas.data.reader import DeepReader
from fednas.errors import FedNASError

MOST_THREADS = 8

Outcome = TypeVar("Outcome")
log = logging.getLogger(__name__)


class _FaultsFound(Exception):
    """Abandons a pixel file that has holes."""


class FileReader(DeepReader):
    """A dataset with a file for each image."""

    skip_bad: bool = False

    def decoded(
        self, files: Sequence[Source], stamps: Sequence[Any] | None = None
    ) -> tuple[Pixels, np.ndarray]:
        """The pixels of the files that can be read, and the positions of those files.

        Embedded files need `stamps`: for each, a tuple that changes when it does.
        """
        stamps = stamps or file_stamps(file for file in files if isinstance(file, Path))
        # Only a full pass finds the bad files, so they are remembered, and tried first next time.
        memo = cache_file(self.name, self.key(stamps), ".bad.json")
        suspects = _remembered(memo)
        if is_sampling():  # a sample would pass over most of the files that are missing
            suspects += [position for position, stamp in enumerate(stamps) if len(stamp) == 1]
        outcomes = _in_threads(self._decoder(self.asked_decoding), [files[p] for p in suspects])
        faults = {
            position: outcome.reason
            for position, outcome in zip(suspects, outcomes, strict=True)
            if isinstance(outcome, Unreadable)
        }
        while True:
            kept = [position for position in range(len(files)) if position not in faults]
            report = [f"{files[p]}: {faults[p]}." for p in sorted(faults)]
            if faults and not (self.skip_bad and kept):
                missing = list(faults.values()).count(MISSING)
                raise FedNASError(
                    f"{len(faults):,} of the {len(files):,} images cannot be read:\n"
                    f"{listed(report, '  ')}\n{self.remedy(missing, len(kept))}"
                )
            try:
                pixels = self._pixels(files, kept, self.key([stamps[p] for p in kept]), faults)
            except _FaultsFound:
                memo.write_text(json.dumps(sorted(faults)), encoding="ascii")
                continue
            if faults:
                warn(f"Skipped {len(faults):,} images that cannot be read.", report)
            return pixels, np.array(kept)

    def remedy(self, missing: int, readable: int) -> str:
        """What to do about files that cannot be read, of which so many are missing."""
        skip = ", or skip them with dataset.skip_bad=true" if readable > missing else ""
        return f"Restore or remove them{skip}."

    def _pixels(
        self, files: Sequence[Source], kept: list[int], key: list[Any], faults: dict[int, str]
    ) -> Pixels:
        decoding, warning = self._measured([files[position] for position in kept], key)
        # A file of each depth that has been met, for a decoding that is interrupted.
        depths = cache_file(self.name, key, ".depths.json")
        pixels = cached_rows(
            self.name,
            key=[*key, decoding.scale] if decoding.scale else key,
            shape=(len(kept), 3, *self.size),
            decode=partial(_decode_all, self._decoder(decoding), files, kept, faults, depths),
        )
        if warning:
            warn(warning)
        return replace(pixels, decoding=decoding)

    def _measured(self, files: Sequence[Source], key: list[Any]) -> tuple[Decoding, str | None]:
        """The dataset's scale takes a pass of its own over the files, so it is remembered."""
        asked = self.asked_decoding
        if asked.version == 1:
            return asked, None
        memo = cache_file(self.name, key, ".scale.json")
        if len(found := _remembered(memo)) != 2:
            wanted = files[:: max(1, len(files) // SAMPLE)] if is_sampling() else files
            outcomes = _in_threads(partial(extent, version=asked.version), wanted)
            seen = list(with_progress(outcomes, len(wanted), "Looking at images"))
            found = list(measure([each for each in seen if isinstance(each, Extent)], asked))
            # Decoding reports the faults, together with those that only it can find.
            if len(seen) == len(files) and not any(isinstance(each, Unreadable) for each in seen):
                with suppress(OSError):  # a prepared cache may be read-only
                    memo.parent.mkdir(parents=True, exist_ok=True)
                    memo.write_text(json.dumps(found), encoding="ascii")
        scale, warning = found
        return replace(asked, scale=scale and tuple(scale)), warning

    def _decoder(self, decoding: Decoding) -> Callable[[Source], Decoded]:
        return lambda file: decode(file, self.size, self.bits, decoding)


def _decode_all(
    decoder: Callable[[Source], Decoded],
    files: Sequence[Source],
    kept: list[int],
    faults: dict[int, str],
    depths: Path,
    rows: range,
) -> Iterator[np.ndarray]:
    wanted, whole, by_bits = [kept[row] for row in rows], True, dict(_remembered(depths))
    outcomes = _in_threads(decoder, [files[position] for position in wanted])
    for position, outcome in zip(wanted, outcomes, strict=True):
        if isinstance(outcome, Unreadable):
            faults[position], whole = outcome.reason, False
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


def _in_threads(
    read: Callable[[Source], Outcome], files: Sequence[Source]
) -> Iterator[Outcome | Unreadable]:
    def attempt(file: Source) -> Outcome | Unreadable:
        try:
            return read(file)
        except Unreadable as fault:
            return fault

    with ThreadPool(min(MOST_THREADS, os.cpu_count() or 1)) as pool:
        yield from pool.imap(attempt, files)


def _remembered(memo: Path) -> list[Any]:
    try:
        return json.loads(memo.read_bytes())
    except (OSError, ValueError):
        return []
