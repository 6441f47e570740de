"""A learner from outside the package, which fails as its settings ask."""

import os
import time
from pathlib import Path

import psutil

from fednas.learners.supervised import Learner

TARGET = f"baseline._target_={__name__}.Misbehaving"


class Misbehaving(Learner):
    """Leaves a file for each process that trains, and does `deed` once, on client 1 in round 2."""

    def __init__(self, network, settings, folder: Path, deed: str = ""):
        super().__init__(network, settings)
        self.folder, self.deed = folder, deed

    def train_round(self, visit):
        print("a learner may print")
        (self.folder / f"{os.getpid()}.pid").touch()
        done = self.folder / "done"
        if (visit.feed.client, visit.round) == (1, 2) and not done.exists():
            done.touch()
            if self.deed == "die":
                psutil.Process().kill()
            if self.deed == "raise":
                raise ValueError("no such luck")
            if self.deed == "hang":
                time.sleep(600)
        return super().train_round(visit)


def overrides(folder, deed=""):
    return "baseline=fedavg", TARGET, f"+baseline.folder='{folder}'", f"+baseline.deed='{deed}'"


def trainers(folder):
    return {int(path.stem) for path in folder.glob("*.pid")}


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
