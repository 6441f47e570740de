"""Sets up the Weights & Biases (W&B) client, and decides whether a run may be uploaded.

The client is quiet, and never prompts for a key.
"""

import os
from collections.abc import Mapping
from typing import Any

DEFAULT_PROJECT = "fednas"
# Any other dataset may be confidential, and so may its client and class names.
PUBLIC_DATASETS = ("digits", "cifar10", "cifar100", "gld23k")
PUBLIC_READERS = (
    "fednas.data.digits.Digits",
    "fednas.data.cifar10.Cifar10",
    "fednas.data.cifar100.Cifar100",
    "fednas.data.gld23k.Gld23k",
)


def import_wandb() -> Any:
    """Import and return the slow `wandb` module, silenced and with its error reporting off."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    wandb.setup(wandb.Settings(silent=True))
    return wandb


def configured_mode() -> str:
    """Return "online", "offline" or "disabled", as set by WANDB_MODE or by the `wandb` command."""
    mode = import_wandb().setup().settings.mode
    return {"dryrun": "offline", "run": "online", "shared": "online"}.get(mode, mode)


def logged_in() -> bool:
    """Tell whether the user has an API key and has not switched W&B offline. Nothing is sent."""
    wandb = import_wandb()
    if wandb.run is not None:  # a run of the caller's own, during which `login` does nothing
        return not (wandb.run.offline or wandb.run.disabled)
    return configured_mode() == "online" and wandb.login(prompt=False, verify=False)


def may_upload(config: Mapping[str, Any]) -> bool:
    """Tell whether a run may go online: if its data is public, or if logger.mode says so.

    Args:
        config: All the run's settings, nested as in config.yaml.
    """
    mode, dataset = config["logger"].get("mode", "auto"), config["dataset"]
    # The name alone proves nothing: it stays when `dataset._target_` is changed.
    is_public = dataset.get("_target_") in PUBLIC_READERS and dataset["name"] in PUBLIC_DATASETS
    return mode == "online" or (mode == "auto" and is_public)


def choose_project(logger_config: Mapping[str, Any]) -> str:
    """Name the W&B project: that of the `logger.*` settings, else W&B's own setting, else ours."""
    return (
        logger_config.get("project") or import_wandb().setup().settings.project or DEFAULT_PROJECT
    )
