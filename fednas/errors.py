"""Errors that the command line shows without a traceback."""

import traceback
from collections.abc import Sequence

IDS_SHOWN = 8
OUT_OF_MEMORY = (
    "There is not enough memory. Lower batch_size, executor.workers, dataset.image_size, "
    "model.channels or model.cells (in retraining, retrain.channels or retrain.cells), "
    "or use search=partial or search=sampled."
)


class FedNASError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


class ClientError(FedNASError):
    """A client's task failed. The message holds the cause, as it may cross processes."""

    @classmethod
    def caused_by(cls, error: Exception, client: str, round: int) -> "ClientError":
        where = f"Client {client!r} failed in round {round}"
        if is_out_of_memory(error):
            return cls(f"{where}. {OUT_OF_MEMORY}")
        frames = traceback.extract_tb(error.__traceback__)
        place = f" (at {frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        return cls(
            f"{where}: {type(error).__name__}: {error}{place}. "
            "Set FEDNAS_TRACEBACK=1 for the full trace."
        )


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's shortage has an exception of its own; the CPU's and MPS's are RuntimeErrors.
    phrases = ("out of memory", "allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, MemoryError) or any(text in str(error).lower() for text in phrases)


def choose_from(ids: Sequence[str]) -> str:
    """Clients' ids, for a message that asks for one."""
    return ", ".join(map(repr, ids[:IDS_SHOWN])) + (", …" if ids[IDS_SHOWN:] else "")
