"""`fednas key=value …`: run what Hydra composes from the arguments, once or as a sweep."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import hydra
import psutil
from hydra.core.utils import env_override
from omegaconf import DictConfig

from fednas import config
from fednas.cli.help import show_help
from fednas.cli.sweep import launch
from fednas.cli.sweep.job import Sweep
from fednas.cli.sweep.validation import validating_few
from fednas.collector import lasting_imports
from fednas.errors import FedNASError
from fednas.heartbeat import activity

SWEEP_SIGNS = ("-m", "--multirun", "hydra.mode=MULTIRUN", "experiment=")


def main(arguments: Sequence[str]) -> int:
    if {"--help", "-h"} & set(arguments):
        return show_help(arguments)
    config.register()
    sweep: Sweep | None = None
    masters: list[DictConfig] = []
    waiting = ExitStack()

    def start_sweep(master: DictConfig) -> None:
        nonlocal sweep
        sweep = launch.planned(master)
        masters.append(master)
        waiting.enter_context(activity(sweep.progress))

    def task(composed: DictConfig) -> None:
        if sweep:
            sweep.run_job(composed)
        else:
            with launch.past_hydra(), activity(lambda: "Starting"):
                single_run(composed)

    launch.on_start.set(start_sweep)
    sweeping = any(argument.startswith(SWEEP_SIGNS) for argument in arguments)
    children = set(psutil.Process().children())
    with _importable(), _as_command_line([config.quoted(each, sweeping) for each in arguments]):
        try:
            with waiting, validating_few():
                hydra.main(str(config.CONF), "config", version_base="1.3")(task)()
        except BaseException as raised:
            if sweep:
                launch.abandon(sweep, children)
            error = raised.error if isinstance(raised, launch.Carried) else raised
            raise _explained(error) from error.__cause__
    return launch.concluded(sweep, masters[0]) if sweep else 0


def single_run(composed: DictConfig) -> None:
    # Imported here, so that --help, a mistyped key and a bad value need not wait for torch.
    from fednas.config.plain import refuse_bad_values

    refuse_bad_values(values := config.resolved(composed))
    with lasting_imports():
        from fednas.cli.summary import conclude
        from fednas.config.settings import Settings
        from fednas.running.experiment import run_experiment

    run = run_experiment(Settings.checked(values))
    if not composed.dry_run:
        conclude(run)


def _explained(error: BaseException) -> BaseException:
    if config.is_config_error(error):
        return config.explained(error)
    if type(error).__module__.startswith(("joblib", "submitit")):
        return FedNASError(
            f"The launcher lost a job: {error}\nRun the same command again to continue the sweep."
        )
    return error


def _importable() -> AbstractContextManager[None]:
    """submitit's jobs must find a clone's code."""
    paths = [os.environ.get("PYTHONPATH"), config.HOME != config.PACKAGE and str(config.HOME)]
    return env_override({"PYTHONPATH": os.pathsep.join(path for path in paths if path)})


@contextmanager
def _as_command_line(arguments: list[str]) -> Iterator[None]:
    """Hydra reads sys.argv, and prints errors itself unless told to let them through."""
    argv, sys.argv = sys.argv, [sys.argv[0], *arguments]
    try:
        with env_override({"HYDRA_FULL_ERROR": "1"}):
            yield
    finally:
        sys.argv = argv
