"""`logger=wandb`: one W&B run for each of ours. Nothing that fails here ends the training."""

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
from fednas.tracking.wandb_link import Link
from fednas.tracking.wandb_tracker import WandbTracker, only_a_warning

LONGEST_NAME = 128  # the service refuses a longer one
QUIET = {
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
    mode: Literal["auto", "online", "offline"] = "auto"
    project: str | None = None
    entity: str | None = None
    timeout: Positive = 30

    @contextmanager
    def track(self, folder: Path, config: Mapping[str, Any]) -> Iterator[Tracker]:
        run = None
        with only_a_warning("W&B did not start, and the run goes on without it"):
            run = self._start(folder, config)
        if run is None:
            yield Tracker()
            return
        exit_code = 1
        try:
            tracker = WandbTracker(run, folder, config["mode"]["name"])
            yield tracker
            exit_code = int(tracker.unfinished)
        finally:
            with only_a_warning("W&B did not finish its run"):
                address = _how_to_sync(run) if run.offline else run.url
                run.finish(exit_code)
                log.info("W&B: %s", address)

    def _start(self, folder: Path, config: Mapping[str, Any]) -> Any:
        if wandb_client.users_mode() == "disabled":
            return None
        link = self._link(folder, config)
        with only_a_warning("W&B cannot go online, so it logs offline"):
            if self._goes_online(config):
                # A start that fails leaves its id unusable in this process.
                online, link = link, replace(link, id=_new_id())
                return self._init(folder, config, online, "online")
        return self._init(folder, config, link, "offline")

    def _goes_online(self, config: Mapping[str, Any]) -> bool:
        if wandb_client.may_upload(config) and wandb_client.logged_in():
            wandb_client.client().Api(timeout=self.timeout)  # raises unless the key is accepted
            return True
        if self.mode == "online":
            log.warning("W&B stays offline. Run `wandb login`, and leave WANDB_MODE unset.")
        return False

    def _link(self, folder: Path, config: Mapping[str, Any]) -> Link:
        """The earlier link, if this run continues where that one stopped."""
        rounds = [config["rounds"], config["retrain"]["rounds"]]
        project = wandb_client.chosen_project(config["logger"])
        earlier = Link.read(folder)
        if earlier and earlier.rounds == rounds and (folder / CHECKPOINTS).exists():
            return replace(earlier, project=project, entity=self.entity or earlier.entity)
        return Link(_new_id(), project, self.entity, rounds)

    def _init(self, folder: Path, config: Mapping[str, Any], link: Link, mode: str) -> Any:
        wandb = wandb_client.client()
        link.write(folder)
        group = os.environ.get("WANDB_RUN_GROUP")  # W&B reads it only once in a process
        run = wandb.init(
            id=link.id,
            project=link.project,
            entity=link.entity,
            name=_within_limit(folder.resolve().name),
            group=group and _within_limit(group),
            job_type=config["baseline"]["name"],
            config=dict(config),
            dir=folder,
            mode=mode,
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            settings=wandb.Settings(
                init_timeout=self.timeout, finish_timeout=self.timeout, **QUIET
            ),
        )
        replace(link, entity=run.entity or None).write(folder)
        return run


def _within_limit(name: str) -> str:
    return name if len(name) <= LONGEST_NAME else shortened(name, LONGEST_NAME - 9)


def _new_id() -> str:
    return secrets.token_hex(6)


def _how_to_sync(run: Any) -> str:
    command = ["wandb", "sync", str(Path(run.dir).parent)]
    quoted = subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command)
    return f"logged offline. To upload it: {quoted}"
