"""W&B's client, set up to be quiet and never to prompt, and whether it may go online."""

import os
from collections.abc import Mapping
from typing import Any

PROJECT = "fednas"
# Any other dataset may be confidential, and so may its client and class names.
PUBLIC_DATASETS = ("digits", "cifar10", "cifar100", "gld23k")
PUBLIC_READERS = (
    "fednas.data.digits.Digits",
    "fednas.data.cifar10.Cifar10",
    "fednas.data.cifar100.Cifar100",
    "fednas.data.gld23k.Gld23k",
)


def client() -> Any:
    """The `wandb` module, which is slow to import."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    wandb.setup(wandb.Settings(silent=True))
    return wandb


def users_mode() -> str:
    """What WANDB_MODE, or the commands `wandb offline` and `wandb disabled`, have set."""
    mode = client().setup().settings.mode
    return {"dryrun": "offline", "run": "online", "shared": "online"}.get(mode, mode)


def logged_in() -> bool:
    """Whether there is a key, and W&B is not switched offline. It sends nothing."""
    wandb = client()
    if wandb.run is not None:  # a run of the caller's own, during which `login` does nothing
        return not (wandb.run.offline or wandb.run.disabled)
    return users_mode() == "online" and wandb.login(prompt=False, verify=False)


def may_upload(config: Mapping[str, Any]) -> bool:
    """Whether the run's settings let it leave this machine unasked."""
    mode, dataset = config["logger"].get("mode", "auto"), config["dataset"]
    # The name alone proves nothing: it stays when `dataset._target_` is changed.
    public = dataset.get("_target_") in PUBLIC_READERS and dataset["name"] in PUBLIC_DATASETS
    return mode == "online" or (mode == "auto" and public)


def chosen_project(logger: Mapping[str, Any]) -> str:
    return logger.get("project") or client().setup().settings.project or PROJECT
