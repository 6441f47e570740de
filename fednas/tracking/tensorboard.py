"""`logger=tensorboard` writes each round's row of metrics.csv as TensorBoard events.

A tracker is one run's connection to the logger, and a phase is a part of a run, such as "search".
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from fednas.tracking.logger import Logger, ReplayingTracker, Tracker

FOLDER = "tensorboard"  # in the run's folder
SUFFIX = ".fednas"  # marks the event files that FedNAS wrote, and so may delete


class TensorBoard(Logger):
    """A logger that writes through Lightning's TensorBoard logger."""

    @model_validator(mode="after")
    def _require_tensorboard(self) -> Self:
        """Refuse these settings unless the tensorboard package is installed."""
        if find_spec("tensorboard") is None:
            raise ValueError("TensorBoard is an optional install. Run: pip install tensorboard")
        return self

    @contextmanager
    def track(self, folder: Path, config: Mapping[str, Any]) -> Iterator[Tracker]:
        """Open a new event file in the run's `folder`. The run's settings, `config`, are unused."""
        from lightning.pytorch.loggers import TensorBoardLogger

        # Each start writes all the rounds, so that a resumed run has none twice and none missing.
        for earlier_file in (folder / FOLDER).glob(f"events.*{SUFFIX}"):
            earlier_file.unlink()
        writer = TensorBoardLogger(folder, FOLDER, version="", filename_suffix=SUFFIX)
        try:
            yield _TensorBoardTracker(writer, folder)
        finally:
            writer.finalize("success")


class _TensorBoardTracker(ReplayingTracker):
    """Writes one run's rounds to TensorBoard."""

    def __init__(self, writer: Any, folder: Path) -> None:
        """Take Lightning's open TensorBoardLogger, and the run's folder."""
        super().__init__(folder)
        self.writer = writer

    def send(self, phase: str, metrics: dict[str, Any]) -> None:
        """Write one round's metrics as "phase/name", with the round's number as the step."""
        step = metrics.pop("round")
        self.writer.log_metrics({f"{phase}/{name}": metrics[name] for name in metrics}, step)
