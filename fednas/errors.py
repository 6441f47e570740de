"""Errors that the command line shows without a traceback."""

import traceback

OUT_OF_MEMORY = (
    "There is not enough memory. Lower batch_size, executor.workers, model.channels, model.cells "
    "or dataset.image_size, or use search=partial or search=sampled."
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
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return cls(
            f"{where}: {type(error).__name__}: {error} (at {frame.filename}, line {frame.lineno}). "
            "Set FEDNAS_TRACEBACK=1 for the full trace."
        )


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's shortage has an exception of its own; the CPU's and MPS's are RuntimeErrors.
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError) or any(text in str(error).lower() for text in phrases)
