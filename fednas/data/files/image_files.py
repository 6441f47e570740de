"""Many image files into the cache, with all that cannot be read reported together."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import numpy as np

from fednas.data.faults import listed, warn
from fednas.data.files import dicom
from fednas.data.files.cache import Notes, cache_file, cached_rows, remembered, stamp
from fednas.data.files.decode import (
    MISSING,
    Embedded,
    Source,
    Unreadable,
    decode,
    extent,
    frame_count,
    is_dicom,
    reading,
)
from fednas.data.files.progress import with_progress
from fednas.data.files.scale import Extent, measure
from fednas.data.images import Pixels, array_id, content_id, positions_by_name
from fednas.data.labels.near_copies import SIDE, thumbnail
from fednas.data.reader import ScaledReader
from fednas.errors import FedNASError

MOST_THREADS = 8
BEFORE_THUMBNAIL = (64, 64)  # a large JPEG decodes to this size at a fraction of the cost


class File(NamedTuple):
    """An image file, with what its bytes tell before it is decoded."""

    source: Source
    id: int = 0  # if it cannot be opened
    is_jpeg: bool = False
    patient: str = ""
    frames: int = 1


def stamps_of(sources: Sequence[Source]) -> list[object]:
    """Make a cache key that changes when any of the files does."""
    return [source.stamp if isinstance(source, Embedded) else stamp(source) for source in sources]


class FileReader(ScaledReader):
    """A dataset with a file for each image."""

    skip_bad: bool = False

    def identified(self, sources: Sequence[Source], cache: str | None = None) -> list[File]:
        """Hash each file and read its header. `cache` begins the name of the cache's file."""

        def identify_all() -> list[Any]:
            found = _each(self._identify, sources, "Identifying images")
            return [() if isinstance(each, Unreadable) else each for each in found]

        def still_unreadable(found: list[Any]) -> bool:
            failed = [source for source, facts in zip(sources, found, strict=True) if not facts]
            return all(isinstance(e, Unreadable) for e in _each(self._identify, failed, "Checking"))

        memo = cache_file(cache or self.name, [stamps_of(sources), self.version], ".ids")
        found = remembered(memo, identify_all, still_unreadable)
        return [File(source, *facts) for source, facts in zip(sources, found, strict=True)]

    def _identify(self, source: Source) -> tuple[int, bool, str, int]:
        with reading(source) as file:
            content = file.read()
        is_jpeg = content.startswith(b"\xff\xd8")
        named = not (is_jpeg or self.legacy) and is_dicom(source)
        patient = dicom.patient(content, self.version) if named else ""
        frames = frame_count(source) if self.own_rules and not is_jpeg else 1
        return content_id(content), is_jpeg, patient, frames

    def decoded(
        self, files: Sequence[File], cache: str | None = None
    ) -> tuple[Pixels, np.ndarray, np.ndarray]:
        """The pixels of the files that can be read, those files' positions, and their contents."""
        ids, asked = [each.id for each in files], self.asked_decoding
        key, shape = [ids, repr(asked), self.skip_bad], (len(files), 3, *self.size)
        pixels, notes = cached_rows(cache or self.name, key, shape, partial(self._decode, files))
        if notes["objection"]:
            self.refuse(notes["objection"])
        if faults := dict(notes["faults"]):
            warn(f"Skipped {len(faults):,} images that cannot be read.", _lines(files, faults))
        contents = np.array(ids, dtype=np.uint64)
        for row, content in notes["contents"]:
            contents[row] = content
        kept = np.setdiff1d(np.arange(len(files)), list(faults))
        decoding = replace(asked, scale=notes["scale"] and tuple(notes["scale"]))
        return replace(pixels, decoding=decoding), kept, contents[kept]

    def thumbnails(self, files: Sequence[File], pixels: Pixels, cache: str) -> Pixels:
        """Decode a thumbnail of each file, as `pixels` were decoded.

        They are not made from those pixels, so that `image_size` has no bearing on the splits.
        """

        def shrink(source: Source) -> np.ndarray:
            return thumbnail(decode(source, BEFORE_THUMBNAIL, None, pixels.decoding).pixels)

        def shrink_all(rows: range, _: Notes) -> Iterator[np.ndarray]:
            for outcome in _each(shrink, [files[row].source for row in rows], "Looking for copies"):
                yield np.zeros(shape[1:], np.uint8) if isinstance(outcome, Unreadable) else outcome

        key = [[file.id for file in files], repr(pixels.decoding)]
        shape = (len(files), 1, SIDE, SIDE)
        return cached_rows(f"{cache}-thumbnails", key, shape, shrink_all)[0]

    def remedy(self, missing: int, readable: int) -> str:
        """What to do about files that cannot be read, of which so many are missing."""
        skip = ", or skip them with dataset.skip_bad=true" if readable > missing else ""
        return f"Restore or remove them{skip}."

    def _decode(self, files: Sequence[File], sample: range, notes: Notes) -> Iterator[np.ndarray]:
        rows = sorted({*sample, *(row for row, each in enumerate(files) if not each.id)})
        decoding, notes["scale"], notes["objection"] = self.asked_decoding, None, None
        if decoding.version > 1:
            others = [files[row].source for row in rows if not files[row].is_jpeg]
            seen = _each(partial(extent, decoding=decoding), others, "Measuring images")
            extents = [each for each in seen if isinstance(each, Extent)]
            if extents or len(sample) == len(files):  # a sample may miss the few that there are
                notes["scale"], notes["objection"] = measure(extents, decoding)
            decoding = replace(decoding, scale=notes["scale"])

        faults, resized = {}, {}
        sources = [files[row].source for row in rows]
        outcomes = _each(lambda s: decode(s, self.size, None, decoding), sources, "Decoding images")
        for row, outcome in zip(rows, outcomes, strict=True):
            if isinstance(outcome, Unreadable):
                faults[row] = outcome.reason
            else:
                resized[row] = array_id(outcome.pixels)
                yield outcome.pixels
        if faults and not (self.skip_bad and resized):
            remedy = self.remedy(list(faults.values()).count(MISSING), len(files) - len(faults))
            raise FedNASError(
                f"{len(faults):,} of the {len(files):,} images cannot be read:\n"
                f"{listed(_lines(files, faults), '  ')}\n{remedy}"
            )

        def content(source: Source) -> int:
            return array_id(decode(source, None, None, decoding).pixels)

        rows = _possible_copies(files, resized)
        found = _each(content, [files[row].source for row in rows], "Comparing images")
        notes["contents"] = [pair for pair in zip(rows, found, strict=True) if type(pair[1]) is int]
        notes["faults"] = list(faults.items())


def _possible_copies(files: Sequence[File], resized: dict[int, int]) -> list[int]:
    """Different files that only their full size can tell apart. `resized` has each row's hash."""
    rows = np.array(list(resized))
    if len({files[row].is_jpeg for row in rows}) > 1:  # a JPEG is shrunk otherwise than its copy
        return rows.tolist()
    alike = positions_by_name(np.array(list(resized.values()), dtype=np.uint64)).values()
    doubtful = (rows[each] for each in alike if len({files[row].id for row in rows[each]}) > 1)
    return [int(row) for each in doubtful for row in each]


def _lines(files: Sequence[File], faults: dict[int, str]) -> list[str]:
    return [f"{files[row].source}: {reason}." for row, reason in faults.items()]


def _each(read: Callable[[Source], Any], sources: Sequence[Source], work: str) -> Iterator[Any]:
    """Each source's outcome, or else its `Unreadable`."""

    def attempt(source: Source) -> Any:
        try:
            return read(source)
        except Unreadable as fault:
            return fault

    with ThreadPool(min(MOST_THREADS, os.cpu_count() or 1)) as pool:
        outcomes = pool.imap(attempt, sources, chunksize=len(sources) // 1000 + 1)
        yield from with_progress(outcomes, len(sources), work)
