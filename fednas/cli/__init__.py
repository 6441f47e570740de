"""The `fednas` command."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
    "check",
    "enrol",
    "serve",
    "join",
)
HYDRA_FLAGS = (
    *("--help", "--hydra-help", "--version", "--cfg", "--resolve", "--package", "--info", "--run"),
    *("--multirun", "--shell-completion", "--config-path", "--config-name", "--config-dir"),
    "--experimental-rerun",
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and give its exit code."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command = arguments.pop(0) if arguments and arguments[0] in SUBCOMMANDS else "train"
    show_messages()
    try:
        if command == "train":
            arguments = _as_meant(arguments)
        with stop_on_signals(), _working_folder_importable():
            return import_module(f"fednas.cli.{command}").main(arguments)
    except Stopped as stop:
        errors.print(f"Stopped. {_how_to_continue(command, arguments)}")
        return stop.exit_code
    except Exception as error:
        message = advice_for(error)
        if message is None or os.environ.get("FEDNAS_TRACEBACK"):
            raise
        errors.print(f"Error: {message}")
        return 1


def advice_for(error: Exception) -> str | None:
    """What to tell the user, or None for a fault of ours, which deserves its traceback."""
    if isinstance(error, FedNASError):
        return str(error)
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    if isinstance(error, OSError) and error.strerror:
        where = f": {error.filename}" if error.filename else ""
        return f"{error.strerror}{where}. Check the path, its permissions and the free space."
    return None


@contextmanager
def _working_folder_importable() -> Iterator[None]:
    """A `_target_` may lie there. It comes last, so that it hides no installed package."""
    folder = os.getcwd()
    sys.path.append(folder)
    try:
        yield
    finally:
        del sys.path[-1 - sys.path[::-1].index(folder)]


def _as_meant(arguments: list[str]) -> list[str]:
    """Hydra would answer a mistyped command, or argparse's habits, with its own grammar."""
    first = arguments[0] if arguments else ""
    if first == "help":
        return ["--help"]
    if first.isalpha() and arguments[1:2] != ["="]:
        raise FedNASError(
            f"There is no command {first!r}. Choose from {', '.join(SUBCOMMANDS)}, or train by "
            "giving settings alone, as key=value. --help lists them."
        )
    for argument in arguments:
        flag = argument.partition("=")[0]
        if flag.startswith("--") and not any(known.startswith(flag) for known in HYDRA_FLAGS):
            raise FedNASError(
                f"There is no option {flag}. Write settings without dashes, as key=value. "
                "--help lists them."
            )
    return arguments


def _how_to_continue(command: str, arguments: Sequence[str]) -> str:
    if command != "train":
        return "Run the same command again to finish."
    for argument in arguments:
        key, _, value = argument.lstrip("+").partition("=")
        if key == "overwrite" and value.lower() != "false":
            return f"To continue from the last round, run the same command without {argument}."
    return "Run the same command again to continue from the last round."


def show_messages() -> None:
    logger = logging.getLogger("fednas")
    logger.handlers, logger.propagate = [MessageHandler()], False
    logger.setLevel(logging.INFO)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # an ASCII terminal must not crash on α or a name
            stream.reconfigure(errors="backslashreplace")
