"""Tasks and errors on their way between processes."""

import pickle
import traceback
from typing import Any

import cloudpickle

from fednas.errors import ClientError, FedNASError


def packed(content: Any) -> bytes:
    """A class from a script or a notebook travels whole, since no worker could import it."""
    try:
        return cloudpickle.dumps(content, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError) as error:
        raise FedNASError(
            f"The learner or the model cannot be sent to a worker ({error}). "
            "Move it into a module of its own, or use executor=inline."
        ) from error


def unpacked(message: bytes) -> Any:
    try:
        return pickle.loads(message)
    except (ImportError, AttributeError) as error:
        raise FedNASError(
            f"A worker cannot import the learner or the model ({error}). "
            "Put its module on PYTHONPATH, or use executor=inline."
        ) from error


def portable(error: FedNASError) -> FedNASError:
    """Pickling drops an error's traceback and cause, so they go along as a note."""
    copy = (ClientError if isinstance(error, ClientError) else FedNASError)(str(error))
    copy.add_note("In the worker:\n" + "".join(traceback.format_exception(error)))
    return copy
