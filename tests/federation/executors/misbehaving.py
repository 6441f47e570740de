"""A learner from outside the package, which fails as its settings ask."""

import os
import signal
import time
from pathlib import Path

import psutil

from fednas.learners.supervised import Learner

TARGET = f"baseline._target_={__name__}.Misbehaving"


class Misbehaving(Learner):
    """Leaves a file for each process that trains. Does one deed at each try of round 2."""

    def __init__(self, network, settings, folder: Path, deeds: tuple[str, ...] = ()):
        super().__init__(network, settings)
        self.folder, self.deeds = folder, deeds

    def train_round(self, visit):
        print("a learner may print")
        with (self.folder / f"{os.getpid()}.pid").open("a") as rounds:
            rounds.write(str(visit.round))
        left = [deed for deed in self.deeds if not (self.folder / deed).exists()]
        if (visit.feed.client, visit.round) == (1, 2) and left:
            (self.folder / left[0]).touch()
            if left[0] == "raise":
                raise ValueError("no such luck")
            if left[0] == "hang":
                time.sleep(600)
            signal.raise_signal(signal.Signals[left[0]])
        return super().train_round(visit)


def overrides(folder, *deeds):
    own = f"+baseline.folder='{folder}'", f"+baseline.deeds=[{','.join(deeds)}]"
    return "baseline=fedavg", TARGET, *own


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
