"""The `fednas` command: it picks the subcommand, and turns errors into messages and exit codes."""

import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from fednas.console import MessageHandler, errors
from fednas.errors import OUT_OF_MEMORY, FedNASError, is_out_of_memory
from fednas.stopping import Stopped, stop_on_signals

# Each is a module here with `main(arguments)`, imported on use so that start-up stays short.
SUBCOMMANDS = (
    "resume",
    "prepare",
    "report",
    "export",
    "predict",
    "evaluate",
    "check",
    "enrol",
    "serve",
    "join",
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, by default the process's, and return its exit code."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command = arguments.pop(0) if arguments and arguments[0] in SUBCOMMANDS else "train"
    show_messages()
    # A `_target_` may lie there. It comes last, so that it hides no installed package.
    original_path = sys.path
    sys.path = [*original_path, os.getcwd()]
    try:
        with stop_on_signals():
            return import_module(f"fednas.cli.{command}").main(arguments)
    except Stopped as stop:
        errors.print(f"Stopped. {_how_to_continue(command, arguments)}")
        return stop.exit_code
    except Exception as error:
        message = advice_for(error)
        if message is None:
            raise
        errors.print(f"Error: {message}")
        return 1
    finally:
        sys.path = original_path


def advice_for(error: Exception) -> str | None:
    """Return what to tell the user of an error, or None for a bug, which deserves its traceback."""
    if os.environ.get("FEDNAS_TRACEBACK"):
        return None
    if isinstance(error, FedNASError):
        return str(error)
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    if isinstance(error, OSError) and error.strerror:
        where = f": {error.filename}" if error.filename else ""
        return f"{error.strerror}{where}. Check the path, its permissions and the free space."
    return None


def _how_to_continue(command: str, arguments: Sequence[str]) -> str:
    """Return the advice for a user who has stopped that subcommand, given its `arguments`."""
    if command not in ("train", "resume"):
        return "Run the same command again to finish."
    for argument in arguments:
        key, _, value = argument.lstrip("+").partition("=")
        if key == "overwrite" and value.lower() != "false":
            return f"To continue from the last round, run the same command without {argument}."
    return "Run the same command again to continue from the last round."


def show_messages() -> None:
    """Print FedNAS's log messages on the terminal, whatever characters they hold."""
    logger = logging.getLogger("fednas")
    logger.handlers = [MessageHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # an ASCII terminal must not crash on α or a name
            stream.reconfigure(errors="backslashreplace")
