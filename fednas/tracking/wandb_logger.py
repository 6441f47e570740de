"""`logger=wandb` logs each FedNAS run as a Weights & Biases (W&B) run, online or offline.

Nothing that fails here ends the training. A link is the file in a run's folder that names its W&B
run. Throughout, `folder` is the run's folder, and `config` its settings, nested as in config.yaml.
"""

import logging
import os
import secrets
import shlex
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from fednas.options import Positive
from fednas.store.folder import CHECKPOINTS
from fednas.store.identity import shortened
from fednas.tracking import wandb_client
from fednas.tracking.logger import Logger, Tracker
from fednas.tracking.wandb_link import WandbLink
from fednas.tracking.wandb_tracker import WandbTracker, warn_on_error

MAX_NAME_LENGTH = 128  # the service refuses a longer name
QUIET_SETTINGS = {
    "silent": True,
    "console": "off",  # capturing it would break the progress bar
    "disable_git": True,
    "save_code": False,
    "host": "",  # or else W&B records this machine's name
    # Each of these costs a short run time, and says more of the machine than a result needs.
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}

log = logging.getLogger(__name__)


class WandbLogger(Logger):
    """The settings of the W&B logger."""

    mode: Literal["auto", "online", "offline"] = "auto"  # auto is online only for public datasets
    project: str | None = None
    entity: str | None = None
    timeout: Positive = 30  # seconds to wait for the service

    @contextmanager
    def track(self, folder: Path, config: Mapping[str, Any]) -> Iterator[Tracker]:
        """Start a W&B run, yield its tracker, and finish the run when the block ends.

        If W&B is disabled or does not start, the tracker sends nothing.
        """
        wandb_run = None
        with warn_on_error("W&B did not start, and the run goes on without it"):
            wandb_run = self._start_run(folder, config)
        if wandb_run is None:
            yield Tracker()
            return
        exit_code = 1
        try:
            tracker = WandbTracker(wandb_run, folder, config["mode"]["name"])
            yield tracker
            exit_code = 1 if tracker.training_failed else 0
        finally:
            with warn_on_error("W&B did not finish its run"):
                address = _sync_advice(wandb_run) if wandb_run.offline else wandb_run.url
                wandb_run.finish(exit_code)
                log.info("W&B: %s", address)

    def _start_run(self, folder: Path, config: Mapping[str, Any]) -> Any:
        """Start a W&B run, online if allowed and possible, or else offline. None if disabled."""
        if wandb_client.configured_mode() == "disabled":
            return None
        link = self._choose_link(folder, config)
        with warn_on_error("W&B cannot go online, so it logs offline"):
            if self._can_go_online(config):
                online_link = link
                # A start that fails leaves its id unusable in this process.
                link = replace(link, id=_new_id())
                return self._init_run(folder, config, online_link, "online")
        return self._init_run(folder, config, link, "offline")

    def _can_go_online(self, config: Mapping[str, Any]) -> bool:
        """Tell whether the run may be uploaded and the user is logged in. A refused key raises."""
        if wandb_client.may_upload(config) and wandb_client.logged_in():
            wandb_client.import_wandb().Api(timeout=self.timeout)  # checks the key
            return True
        if self.mode == "online":
            log.warning("W&B stays offline. Run `wandb login`, and leave WANDB_MODE unset.")
        return False

    def _choose_link(self, folder: Path, config: Mapping[str, Any]) -> WandbLink:
        """Reuse the folder's W&B run if this run resumes it unchanged, or else name a new one."""
        rounds = [config["rounds"], config["retrain"]["rounds"]]
        project = wandb_client.choose_project(config["logger"])
        earlier = WandbLink.read(folder)
        if earlier and earlier.rounds == rounds and (folder / CHECKPOINTS).exists():
            return replace(earlier, project=project, entity=self.entity or earlier.entity)
        return WandbLink(_new_id(), project, self.entity, rounds)

    def _init_run(self, folder: Path, config: Mapping[str, Any], link: WandbLink, mode: str) -> Any:
        """Call `wandb.init` for the linked run, store the link, and return the `wandb.Run`.

        Args:
            mode: "online" or "offline".
        """
        wandb = wandb_client.import_wandb()
        link.write(folder)
        group = os.environ.get("WANDB_RUN_GROUP")  # W&B reads it only once in a process
        wandb_run = wandb.init(
            id=link.id,
            project=link.project,
            entity=link.entity,
            name=_shorten(folder.resolve().name),
            group=None if group is None else _shorten(group),
            job_type=config["baseline"]["name"],
            config=dict(config),
            dir=folder,
            mode=mode,
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            settings=wandb.Settings(
                init_timeout=self.timeout, finish_timeout=self.timeout, **QUIET_SETTINGS
            ),
        )
        replace(link, entity=wandb_run.entity or None).write(folder)
        return wandb_run


def _shorten(name: str) -> str:
    """Cut a name to the length that W&B accepts. A cut name ends in a checksum of 9 characters."""
    return name if len(name) <= MAX_NAME_LENGTH else shortened(name, MAX_NAME_LENGTH - 9)


def _new_id() -> str:
    """Draw a random id for a W&B run."""
    return secrets.token_hex(6)


def _sync_advice(wandb_run: Any) -> str:
    """Tell the user which command uploads an offline `wandb.Run`, quoted for their shell."""
    command = ["wandb", "sync", str(Path(wandb_run.dir).parent)]
    quoted = subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command)
    return f"logged offline. To upload it: {quoted}"
