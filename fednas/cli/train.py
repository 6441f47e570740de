"""`fednas key=value …` trains with the settings that Hydra composes from the arguments.

With -m it runs a sweep, which is one run for each combination of the listed values.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from omegaconf import OmegaConf

from fednas import config
from fednas.cli import SUBCOMMANDS
from fednas.cli.help import show_help
from fednas.cli.sweep import launch
from fednas.collector import lasting_imports
from fednas.config.plain import refuse_bad_values
from fednas.errors import FedNASError
from fednas.heartbeat import activity


def main(arguments: Sequence[str]) -> int:
    """Train, sweep, or show help or settings, as the command line asks. Return the exit code."""
    options = _parse(arguments)
    overrides, config_dir = options.overrides, options.config_dir
    if options.help or overrides == ["help"]:
        return show_help(overrides if options.help else [], config_dir)
    if options.cfg:
        hydra_overrides = config.for_hydra(overrides, config_dir)
        with config.explain_hydra_errors():
            unresolved = config.compose_unresolved(hydra_overrides)
            print(OmegaConf.to_yaml(unresolved, resolve=options.resolve), end="")
        return 0
    if sweep := launch.plan_sweep(overrides, config_dir, options.multirun):
        return launch.run_sweep(sweep)

    values = config.composed(overrides, config_dir)
    refuse_bad_values(values)
    # Imported here, so that --help, a mistyped key and a bad value need not wait for torch.
    with activity(lambda: "Starting"), lasting_imports():
        from fednas.cli.summary import conclude
        from fednas.config.settings import Settings
        from fednas.running.experiment import run_experiment

    settings = Settings.checked(values)
    run = run_experiment(settings)
    return 0 if settings.dry_run else conclude(run)


def _parse(arguments: Sequence[str]) -> Namespace:
    """Parse the command line, and explain a mistyped command or a setting written with dashes."""
    if arguments and arguments[0].isalpha() and arguments[0] != "help":
        raise FedNASError(
            f"There is no command {arguments[0]!r}. Choose from {', '.join(SUBCOMMANDS)}, or train "
            "by giving settings alone, as key=value. --help lists them."
        )
    parser = ArgumentParser("fednas", add_help=False)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--config-dir", "-cd", type=Path, metavar="DIR")
    parser.add_argument("--cfg", "-c", choices=["job"])
    for flags in (["--help", "-h"], ["--multirun", "-m"], ["--resolve"]):
        parser.add_argument(*flags, action="store_true")
    options, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        raise FedNASError(
            f"There is no option {unknown[0].partition('=')[0]}. Write settings without dashes, as "
            "key=value. --help lists them."
        )
    return options
