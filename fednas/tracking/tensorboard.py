"""`logger=tensorboard`: the rows of metrics.csv, through Lightning's TensorBoard logger."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from fednas.tracking.logger import Logger, Replaying, Tracker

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


class _Tracker(Replaying):
    def __init__(self, writer: Any, folder: Path) -> None:
        super().__init__(folder)
        self.writer = writer

    def send(self, phase: str, numbers: dict[str, Any]) -> None:
        step = numbers.pop("round")
        self.writer.log_metrics({f"{phase}/{name}": x for name, x in numbers.items()}, step)
