"""Errors that the command line shows without a traceback, and helpers for their messages.

A client, or site, holds a part of the data and trains on it. The coordinator sends it tasks.
"""

import traceback
from collections.abc import Sequence
from pathlib import Path

NAMES_SHOWN = 10
OUT_OF_MEMORY = (
    "There is not enough memory. Lower batch_size, executor.workers, dataset.image_size, "
    "model.channels or model.cells (in retraining, retrain.channels or retrain.cells), "
    "or use search=partial or search=sampled."
)
# Only torch's CUDA allocator has a special exception for running out of memory. The CPU, MPS,
# cuBLAS and cuDNN raise a RuntimeError with one of these phrases, in upper or lower case.
MEMORY_PHRASES = (
    "out of memory",
    "out_of_memory",
    "allocate memory",
    "not enough memory",
    "bad_alloc",
    "_alloc_failed",
    "_allocation_failed",
    # cuDNN says these when no convolution's working space fits.
    "unable to find an engine",
    "unable to find a valid cudnn algorithm",
)
GPU_TAKEN = (
    "The GPU is busy. In exclusive mode it admits one process, and another one holds it. "
    "Wait for that to end, or give each run a GPU of its own, with device=cuda:N."
)
RETRAIN = (
    "Restore it, or delete the run's results.json and use `fednas resume`, which trains again "
    "what is lost."
)


class FedNASError(Exception):
    """A problem that the user can put right. The message names the cause and the fix."""


class ClientError(FedNASError):
    """A client's task failed. The cause is in the message, so that it can cross processes."""

    @classmethod
    def caused_by(cls, error: Exception, client: str, round: int) -> "ClientError":
        """Wrap an exception from a client's task, with advice if memory ran out or the GPU is busy.

        Args:
            error: What the task raised.
            client: The client's id.
            round: The number of the federated round.
        """
        where = f"Client {client!r} failed in round {round}"
        if is_out_of_memory(error):
            return cls(f"{where}. {memory_advice(error)}")
        if "busy or unavailable" in str(error):
            return cls(f"{where}. {GPU_TAKEN}")
        frames = traceback.extract_tb(error.__traceback__)
        place = f" (at {frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        return cls(
            f"{where}: {type(error).__name__}: {error}{place}. "
            "Set FEDNAS_TRACEBACK=1 for the full trace."
        )


class Refusal(FedNASError):
    """A site will not do what the coordinator asks of it."""


class Damaged(FedNASError):
    """A file that FedNAS stored earlier is missing or cannot be read."""

    def __init__(self, path: Path, remedy: str = RETRAIN) -> None:
        """Build the message from the file's `path` and `remedy`, which says what to do."""
        super().__init__(f"{path} is missing or damaged. {remedy}")
        self.path = path


class Untrusted(FedNASError):
    """Going on would import code from outside FedNAS, and the user has not allowed that."""

    def __init__(self, target: object) -> None:
        """Build the message from `target`, the import path of that code."""
        super().__init__(
            f"This needs {target!r:.200}, which is not part of FedNAS, and importing it "
            "runs its code. If you know that code, add --trust (in Python, trust=True)."
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error says that memory ran out, on the CPU or on a GPU."""
    message = str(error).lower()
    return isinstance(error, MemoryError) or any(phrase in message for phrase in MEMORY_PHRASES)


def memory_advice(error: BaseException) -> str:
    """Say what to lower, and quote the error, since cuDNN's can also mean a broken install."""
    first_sentence = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    return f"{OUT_OF_MEMORY} The error was: {first_sentence or type(error).__name__}."


def some_of(names: Sequence[str]) -> str:
    """Join the first few names with commas for a message, and say how many are left out."""
    shown = ", ".join(names[:NAMES_SHOWN])
    if len(names) <= NAMES_SHOWN:
        return shown
    return f"{shown}, and {len(names) - NAMES_SHOWN:,} more"


def choose_from(ids: Sequence[str]) -> str:
    """List the first few client ids in quotes, for a message that asks the user to pick one."""
    return some_of([repr(client_id) for client_id in ids])
