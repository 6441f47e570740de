"""`fednas key=value …`: run what Hydra composes from the arguments."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import hydra
from omegaconf import DictConfig

from fednas import config
from fednas.errors import FedNASError


def main(arguments: Sequence[str]) -> int:
    config.register()
    application = hydra.main(str(config.CONF), "config", version_base="1.3")(job)
    try:
        with _as_command_line([config.quoted(argument) for argument in arguments]):
            application()
    except config.CONFIG_ERRORS as error:
        raise config.explained(error) from error
    return 0


def job(composed: DictConfig) -> None:
    # Imported here, so that --help and a mistyped key need not wait for torch.
    from fednas.experiment import run_experiment
    from fednas.outputs.console import print_summary
    from fednas.settings import Settings

    run = run_experiment(Settings.checked(config.resolved(composed)))
    if composed.dry_run:
        return
    print_summary(run)
    if run.results["status"] == "diverged":
        raise FedNASError("Training diverged: the clients' updates are not finite. Lower lr.")


@contextmanager
def _as_command_line(arguments: list[str]) -> Iterator[None]:
    """Hydra reads sys.argv, and prints errors itself unless told to let them through."""
    argv, full_error = sys.argv, os.environ.get("HYDRA_FULL_ERROR")
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = [argv[0], *arguments], "1"
    try:
        yield
    finally:
        sys.argv = argv
        del os.environ["HYDRA_FULL_ERROR"]
        if full_error is not None:
            os.environ["HYDRA_FULL_ERROR"] = full_error
