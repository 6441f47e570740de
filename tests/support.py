"""Tiny runs, in this process or through the real command."""

import re
import subprocess
import sys
from copy import deepcopy
from functools import cache
from pathlib import Path

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fednas import config
from fednas.config.settings import Settings
from fednas.errors import FedNASError
from fednas.planning.plan import Plan
from fednas.planning.simulation import Simulation
from fednas.running.experiment import run_experiment

REPOSITORY = Path(__file__).parents[1]
TINY = (
    "dataset.limit=120",
    "partition.clients=3",
    "model.channels=4",
    "model.cells=1",
    "rounds=2",
    "retrain.rounds=2",
    "batch_size=16",
    "device=cpu",
    "executor=inline",
    "logger=none",
    "report=false",
)


def tiny(*overrides):
    """The tiny run's overrides, with these in the place of any that set the same key."""
    return list({each.partition("=")[0]: each for each in (*TINY, *overrides)}.values())


@cache
def _chosen(*groups):
    return config.compose_unresolved(config.for_hydra(groups, None))


@cache
def composed(*overrides):
    """Hydra takes longer than many a tiny run, so it composes each choice of groups once."""
    values = [each for each in overrides if re.match(r"[\w.]+=", each) and not _is_group(each)]
    try:
        found = deepcopy(_chosen(*(each for each in overrides if each not in values)))
        for each in config.parse_overrides(config.for_hydra(values, None)):
            OmegaConf.update(found, each.key_or_group, each.value())
        return config.resolve(found)
    except (FedNASError, OmegaConfBaseException):  # for the command's own message
        return config.composed(overrides)


def _is_group(override):
    key = override.partition("=")[0]
    return key in ("experiment", "baseline_model") or (config.CONF / key).is_dir()


def settings(*overrides):
    return Settings.checked(composed(*tiny(*overrides)))


def federation(*overrides):
    return Simulation(settings(*overrides)).federation


def plan(*overrides):
    return Plan(chosen := settings(*overrides), Simulation(chosen).roster)


def run(out, *overrides):
    return run_experiment(Settings.checked(composed(*tiny(*overrides)) | {"out": str(out)}))


def command(*arguments):
    return [sys.executable, str(REPOSITORY / "run.py"), *map(str, arguments)]


def fednas(*arguments, **keywords):
    """The real command in a new process. That costs seconds: prefer `fednas.cli.main`."""
    return subprocess.run(command(*arguments), capture_output=True, text=True, **keywords)
