"""Decodes many image files into the cache, and reports all unreadable ones together.

A `Source` is an image file, on disk or embedded in a larger file. `Pixels` refers to a cached uint8
array of images × channels × height × width. A `Decoding` holds the settings that turn a file into
such an image. A "row" here is a file's position in the list of files.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import numpy as np

from fednas.data.faults import format_lines, warn
from fednas.data.files import dicom
from fednas.data.files.cache import Notes, cache_file, cached_json, cached_rows, file_stamp
from fednas.data.files.decode import (
    MISSING,
    Embedded,
    Source,
    Unreadable,
    decode,
    frame_count,
    is_dicom,
    measure_extent,
    open_source,
)
from fednas.data.files.progress import with_progress
from fednas.data.files.scale import Decoding, Extent, Window, choose_scale
from fednas.data.images import Pixels, array_id, content_id, positions_by_name
from fednas.data.labels.near_copies import THUMBNAIL_SIDE, thumbnail
from fednas.data.reader import ScaledReader
from fednas.errors import FedNASError

MAX_THREADS = 8
BEFORE_THUMBNAIL = (64, 64)  # a large JPEG decodes to this size at a fraction of the cost


class File(NamedTuple):
    """An image file, with what its bytes tell before it is decoded."""

    source: Source
    id: int = 0  # a hash of its bytes, or 0 if it cannot be opened
    is_jpeg: bool = False
    patient: str = ""  # DICOM's PatientID
    frames: int = 1


def source_stamps(sources: Sequence[Source]) -> list[object]:
    """Make a cache key that changes when any of the files does."""
    return [
        source.stamp if isinstance(source, Embedded) else file_stamp(source) for source in sources
    ]


class FileReader(ScaledReader):
    """A reader of a dataset that has a file for each image."""

    skip_bad: bool = False  # whether to leave out unreadable files instead of refusing them

    def identify_files(
        self, sources: Sequence[Source], cache_name: str | None = None
    ) -> list[File]:
        """Hash each file and read its header, or take both from the cache if none has changed.

        Args:
            sources: The image files.
            cache_name: Begins the name of the cache's file. By default it is the dataset's name.
        """

        def identify_all() -> list[Any]:
            """List the fields of each `File` after its source, or none for an unreadable one."""
            outcomes = _read_in_parallel(self._identify, sources, "Identifying images")
            return [() if isinstance(outcome, Unreadable) else outcome for outcome in outcomes]

        def failures_remain(records: list[Any]) -> bool:
            """Tell whether every file that was cached as unreadable still is."""
            failed = [source for source, fields in zip(sources, records, strict=True) if not fields]
            outcomes = _read_in_parallel(self._identify, failed, "Checking")
            return all(isinstance(outcome, Unreadable) for outcome in outcomes)

        path = cache_file(cache_name or self.name, [source_stamps(sources), self.version], ".ids")
        records = cached_json(path, identify_all, failures_remain)
        return [File(source, *fields) for source, fields in zip(sources, records, strict=True)]

    def _identify(self, source: Source) -> tuple[Any, ...]:
        """Read one file, and return the fields of its `File` that come after the source."""
        with open_source(source) as file:
            content = file.read()
        is_jpeg = content.startswith(b"\xff\xd8")
        may_name_patient = not (is_jpeg or self.legacy) and is_dicom(source)
        patient = dicom.patient_id(content, self.version) if may_name_patient else ""
        frames = frame_count(source) if self.uses_own_data_rules and not is_jpeg else 1
        return File(source, content_id(content), is_jpeg, patient, frames)[1:]

    def decode_files(
        self, files: Sequence[File], cache_name: str | None = None
    ) -> tuple[Pixels, np.ndarray, np.ndarray]:
        """Decode the files into one cached array at the dataset's image size.

        Args:
            files: The image files, from `identify_files`.
            cache_name: Begins the name of the cache's file. By default it is the dataset's name.

        Returns:
            The pixels of the readable files, those files' positions in `files`, and a hash of each
            one's content, which is equal for the same picture in different formats.
        """
        ids = [file.id for file in files]
        requested = self.requested_decoding
        pixels, notes = cached_rows(
            cache_name or self.name,
            key=[ids, repr(requested), self.skip_bad],
            shape=(len(files), 3, *self.size),
            decode=partial(self._decode_rows, files),
        )
        if notes["objection"]:
            self.refuse(notes["objection"])
        failures = dict(notes["faults"])
        if failures:
            warn(
                f"Skipped {len(failures):,} images that cannot be read.",
                _describe_failures(files, failures),
            )
        contents = np.array(ids, dtype=np.uint64)
        for row, content in notes["contents"]:
            contents[row] = content
        readable = np.setdiff1d(np.arange(len(files)), list(failures))
        decoding = replace(requested, scale=tuple(notes["scale"]) if notes["scale"] else None)
        return replace(pixels, decoding=decoding), readable, contents[readable]

    def make_thumbnails(self, files: Sequence[File], pixels: Pixels, cache_name: str) -> Pixels:
        """Decode a tiny grey thumbnail of each file into the cache, for finding near-copies.

        They are made from the files, not from `pixels`, so that `image_size` cannot affect the
        splits.

        Args:
            files: The image files.
            pixels: Their decoded images, whose decoding settings are used again.
            cache_name: Begins the name of the cache's file.
        """
        key = [[file.id for file in files], repr(pixels.decoding)]
        shape = (len(files), 1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)

        def shrink(source: Source) -> np.ndarray:
            """Decode one file to its thumbnail."""
            return thumbnail(decode(source, BEFORE_THUMBNAIL, None, pixels.decoding).pixels)

        def shrink_all(rows: range, _: Notes) -> Iterator[np.ndarray]:
            """Yield the thumbnails of these rows, with a black one for an unreadable file."""
            sources = [files[row].source for row in rows]
            for outcome in _read_in_parallel(shrink, sources, "Looking for copies"):
                yield np.zeros(shape[1:], np.uint8) if isinstance(outcome, Unreadable) else outcome

        return cached_rows(f"{cache_name}-thumbnails", key, shape, shrink_all)[0]

    def advise_on_unreadable(self, missing: int, readable: int) -> str:
        """Return a sentence that tells the user what to do about unreadable files.

        Args:
            missing: How many files do not exist.
            readable: How many files could be read.
        """
        skip = ", or skip them with dataset.skip_bad=true" if readable > missing else ""
        return f"Restore or remove them{skip}."

    def _decode_rows(
        self, files: Sequence[File], wanted_rows: range, notes: Notes
    ) -> Iterator[np.ndarray]:
        """Yield the decoded images of the wanted files, and fail on unreadable ones at the end.

        With `skip_bad`, those are only left out.

        Args:
            files: All of the dataset's files.
            wanted_rows: All rows, or a sample of them in a dry run.
            notes: Receives what is cached beside the pixels: the "scale" to 8 bits, any "objection"
                to that scale, the "contents" hashes of possible copies, and the "faults" of
                unreadable files.
        """
        # Files that could not be opened are always tried, so that a dry run reports them too.
        rows = sorted({*wanted_rows, *(row for row, file in enumerate(files) if not file.id)})
        scale, notes["objection"] = self._measure_scale(
            [files[row] for row in rows], is_sample=len(wanted_rows) != len(files)
        )
        notes["scale"] = scale
        decoding = replace(self.requested_decoding, scale=scale)

        failures = {}
        resized_hashes = {}
        outcomes = _read_in_parallel(
            lambda source: decode(source, self.size, None, decoding),
            [files[row].source for row in rows],
            "Decoding images",
        )
        for row, outcome in zip(rows, outcomes, strict=True):
            if isinstance(outcome, Unreadable):
                failures[row] = outcome.reason
            else:
                resized_hashes[row] = array_id(outcome.pixels)
                yield outcome.pixels
        if failures and not (self.skip_bad and resized_hashes):
            missing = list(failures.values()).count(MISSING)
            advice = self.advise_on_unreadable(missing, len(files) - len(failures))
            raise FedNASError(
                f"{len(failures):,} of the {len(files):,} images cannot be read:\n"
                f"{format_lines(_describe_failures(files, failures), '  ')}\n{advice}"
            )
        candidates = _possible_copies(files, resized_hashes)
        notes["contents"] = _hash_at_full_size(files, candidates, decoding)
        notes["faults"] = list(failures.items())

    def _measure_scale(
        self, files: Sequence[File], is_sample: bool
    ) -> tuple[Window | None, str | None]:
        """Choose the values that become black and white in the files of more than 8 bits.

        Args:
            files: The files to measure.
            is_sample: Whether they are only a sample of the dataset.

        Returns:
            Those two values if any are needed, and any reason to refuse the data.
        """
        decoding = self.requested_decoding
        if decoding.version == 1:  # which scaled each image by itself
            return None, None
        sources = [file.source for file in files if not file.is_jpeg]
        measure = partial(measure_extent, decoding=decoding)
        outcomes = _read_in_parallel(measure, sources, "Measuring images")
        extents = [outcome for outcome in outcomes if isinstance(outcome, Extent)]
        if is_sample and not extents:  # a sample may miss the few that there are
            return None, None
        return choose_scale(extents, decoding)


def _possible_copies(files: Sequence[File], resized_hashes: dict[int, int]) -> list[int]:
    """List the rows of files that may hold the same picture although their bytes differ.

    Args:
        files: All of the dataset's files.
        resized_hashes: By row, a hash of each readable file's resized pixels.
    """
    rows = np.array(list(resized_hashes))
    if len({files[row].is_jpeg for row in rows}) > 1:  # a JPEG is shrunk otherwise than its copy
        return rows.tolist()
    hashes = np.array(list(resized_hashes.values()), dtype=np.uint64)
    candidates = []
    for positions in positions_by_name(hashes).values():
        if len({files[row].id for row in rows[positions]}) > 1:
            candidates += rows[positions].tolist()
    return candidates


def _hash_at_full_size(
    files: Sequence[File], rows: list[int], decoding: Decoding
) -> list[tuple[int, int]]:
    """Decode the files at these rows without resizing, and list each row with its pixels' hash."""

    def hash_pixels(source: Source) -> int:
        """Hash one file's pixels at their full size."""
        return array_id(decode(source, None, None, decoding).pixels)

    sources = [files[row].source for row in rows]
    outcomes = _read_in_parallel(hash_pixels, sources, "Comparing images")
    return [
        (row, outcome)
        for row, outcome in zip(rows, outcomes, strict=True)
        if not isinstance(outcome, Unreadable)
    ]


def _describe_failures(files: Sequence[File], failures: dict[int, str]) -> list[str]:
    """Write a line for each unreadable file. `failures` maps its row to the reason."""
    return [f"{files[row].source}: {reason}." for row, reason in failures.items()]


def _read_in_parallel(
    read: Callable[[Source], Any], sources: Sequence[Source], description: str
) -> Iterator[Any]:
    """Call `read` on each source in threads, and yield each result or `Unreadable` in order.

    `description` labels the progress bar.
    """

    def attempt(source: Source) -> Any:
        """Return the result for one source, or the error if it is unreadable."""
        try:
            return read(source)
        except Unreadable as error:
            return error

    with ThreadPool(min(MAX_THREADS, os.cpu_count() or 1)) as pool:
        outcomes = pool.imap(attempt, sources, chunksize=len(sources) // 1000 + 1)
        yield from with_progress(outcomes, len(sources), description)
