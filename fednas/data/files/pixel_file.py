"""Writing a file of pixels so that an interrupted attempt can be continued, and checking one."""

import hashlib
import io
import json
import math
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

FORMAT = 1
SECONDS_BETWEEN_NOTES = 2.0  # the most work that a killed process loses


def is_intact(path: Path, shape: tuple[int, ...], checksum: str) -> bool:
    """Whether a finished file still holds, byte for byte, what was written."""
    header = _header(shape)
    with path.open("rb") as file:
        if file.read(len(header)) != header:
            return False
        return hashlib.file_digest(file, lambda: _empty_digest(shape)).hexdigest() == checksum


def _header(shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def _empty_digest(shape: tuple[int, ...]) -> "hashlib._Hash":
    return hashlib.sha256(repr(shape).encode())


class PartialPixels:
    """Its note says how many images it holds, with their checksum.

    Nothing is trusted that does not match the note: after a power cut, a file's end may be noise.
    """

    def __init__(self, target: Path, shape: tuple[int, ...]) -> None:
        self.path, self._note = target.with_suffix(".partial"), target.with_suffix(".progress")
        self._shape, self.image_bytes = shape, math.prod(shape[1:])
        self._header = _header(shape)
        self.rows, self._digest = 0, _empty_digest(shape)
        with suppress(OSError, ValueError, KeyError, TypeError):
            self._take_up()
        if not self.rows:
            self.discard()

    def _take_up(self) -> None:
        note, digest = json.loads(self._note.read_bytes()), self._digest.copy()
        with self.path.open("rb") as file:
            header = file.read(len(self._header))
            for _ in range(min(note["rows"], self._shape[0])):
                digest.update(file.read(self.image_bytes))
        if (note["format"], header, note["sha256"]) == (FORMAT, self._header, digest.hexdigest()):
            self.rows, self._digest = note["rows"], digest

    def complete(self, images: Iterable[np.ndarray]) -> str:
        """Append the remaining images. Gives the checksum of them all."""
        noted = time.monotonic()
        # Plain writes, not a memory map: on a full disk those raise an error instead of SIGBUS.
        with self.path.open("r+b" if self.rows else "wb") as file:
            file.write(self._header)
            file.seek(self.rows * self.image_bytes, io.SEEK_CUR)
            file.truncate()
            state = self.rows, self._digest.hexdigest()  # one value, as a signal may come anywhere
            try:
                for row, image in zip(range(self.rows, self._shape[0]), images, strict=True):
                    raw = image.astype(np.uint8, casting="no").reshape(self._shape[1:]).tobytes()
                    self._digest.update(raw)
                    file.write(raw)
                    state = row + 1, self._digest.hexdigest()
                    if time.monotonic() - noted > SECONDS_BETWEEN_NOTES:
                        file.flush()
                        self._write_note(*state)
                        noted = time.monotonic()
            finally:
                self._write_note(*state)
        return state[1]

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        self._note.unlink(missing_ok=True)

    def _write_note(self, rows: int, checksum: str) -> None:
        note = {"format": FORMAT, "rows": rows, "sha256": checksum}
        self._note.write_text(json.dumps(note), encoding="ascii")
