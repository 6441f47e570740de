"""`logger=tensorboard`: the rows of metrics.csv, through Lightning's TensorBoard logger."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from fednas.store.stored import StoredRun
from fednas.tracking.logger import Logger, Tracker

FOLDER, SUFFIX = "tensorboard", ".fednas"


class TensorBoard(Logger):
    @model_validator(mode="after")
    def _installed(self) -> Self:
        if find_spec("tensorboard") is None:
            raise ValueError("TensorBoard is an optional install. Run: pip install tensorboard")
        return self

    @contextmanager
    def track(self, folder: Path, config: Mapping[str, Any]) -> Iterator[Tracker]:
        from lightning.pytorch.loggers import TensorBoardLogger

        # Each start writes all the rounds, so that a resumed run has none twice and none missing.
        for earlier in (folder / FOLDER).glob(f"events.*{SUFFIX}"):
            earlier.unlink()
        writer = TensorBoardLogger(folder, FOLDER, version="", filename_suffix=SUFFIX)
        try:
            yield _Tracker(writer, folder)
        finally:
            writer.finalize("success")


class _Tracker(Tracker):
    def __init__(self, writer: Any, folder: Path) -> None:
        self.writer, self.folder, self.started = writer, folder, False

    def log_round(self, phase: str, row: Mapping[str, Any]) -> None:
        if self.started:
            self._write(phase, row)
        else:
            self._catch_up()

    def log_result(self, run: StoredRun) -> None:
        if not self.started:
            self._catch_up()

    def _catch_up(self) -> None:
        self.started = True
        for row in StoredRun(self.folder).metrics:
            self._write(row["phase"], row)

    def _write(self, phase: str, row: Mapping[str, Any]) -> None:
        numbers = {k: v for k, v in row.items() if k != "round" and isinstance(v, int | float)}
        self.writer.log_metrics({f"{phase}/{k}": v for k, v in numbers.items()}, row["round"])
