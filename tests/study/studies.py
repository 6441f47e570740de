"""Small studies on loopback, with the real server and a process for each command."""

import json
import multiprocessing.forkserver
import os
import signal
import socket
import sys
import time
from contextlib import chdir
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from safetensors.numpy import load_file

from fednas.cli import main
from fednas.study import connection, farewells, link, responder
from fednas.study.participant import Participant
from tests.support import REPOSITORY

QUIET = ("logger=none", "report=false")
SMALL = ("dataset.image_size=8", "dataset.augment.shift=1", "mode=personalized", *QUIET)
DITTO = (*SMALL, "baseline=ditto", "model=resnet8", "eval_every=2")
# A process that has imported the libraries once, and forks, spares each command ten seconds.
FORKS = multiprocessing.get_context("forkserver")
PRELOAD = ("fednas.study.coordinator", "fednas.cli.summary", "torchvision")
PRELOAD_ALL = ("tests.study.preloaded",)  # quicker still, but it inflates a process's memory
FORKS.set_forkserver_preload(list(PRELOAD))


@cache
def _start_fork_server(preload):
    """A process has only one, and other tests may have started it with other imports."""
    multiprocessing.forkserver._forkserver._stop()
    FORKS.set_forkserver_preload(list(preload))
    with chdir(REPOSITORY):
        multiprocessing.forkserver.ensure_running()


def kinds_that_a_site_knows():
    """The kinds of task in a fresh process that has imported a site's code alone."""
    _start_fork_server(PRELOAD_ALL)
    with FORKS.Pool(1) as pool:
        return pool.apply(_preloaded_kinds)


def _preloaded_kinds():
    return sys.modules[PRELOAD_ALL[0]].KINDS_THAT_A_SITE_KNOWS


def write_scans(root, sites, images=60, side=8):
    """`sites` gives each one's classes. A class shows in the brightness of the upper half."""
    rng = np.random.default_rng(0)
    for site, classes in sites.items():
        for index in range(images):
            name, pixels = classes[index % len(classes)], rng.integers(120, size=(side, side))
            pixels[: side // 2] += 40 * (ord(name[0].lower()) % 4)
            (root / site / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(root / site / name / f"{index}.png")
    return root


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def _stop_at(kind, round, signal_name):
    """Have this site kill or suspend itself as it first gets that task."""
    perform = Participant.perform

    def stopping(site, header, payload):
        task = json.loads(header)
        if (task["kind"], task["round"]) == (kind, int(round)):
            Participant.perform = perform
            os.kill(os.getpid(), signal.Signals[signal_name])
        return perform(site, header, payload)

    Participant.perform = stopping


def _carry_out(arguments, log, environment):
    os.environ.update(environment)
    farewells.FAREWELL_SECONDS = 2  # for which a finished `serve` waits for a site that has gone
    connection.HEARTBEAT_SECONDS = 0.25
    link.REDIAL_SECONDS = responder.CHECK_SECONDS = 0.1
    if "STOP_AT" in environment:
        _stop_at(*environment["STOP_AT"].split())
    if "TERMINAL" in environment:
        sys.stdin = open(environment["TERMINAL"])  # noqa: SIM115
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    raise SystemExit(main(arguments))


class Command:
    def __init__(self, log, arguments, environment):
        self.log = log
        given = list(map(str, arguments)), log, {**os.environ, **environment}
        self.process = FORKS.Process(target=_carry_out, args=given)
        self.process.start()

    @property
    def output(self):
        return self.log.read_text(encoding="utf-8") if self.log.exists() else ""

    def says(self, text):
        wait_until(lambda: text in self.output or not self.process.is_alive())
        assert text in self.output, self.output

    def ends(self, code=0):
        self.process.join(240)
        assert self.process.exitcode == code, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def suspends(self):
        process = psutil.Process(self.process.pid)
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)

    def kill(self):
        self.process.kill()
        self.process.join()


@dataclass
class Study:
    folder: Path
    scans: Path
    port: int = field(default_factory=free_port)
    commands: list = field(default_factory=list)
    preload: tuple = PRELOAD

    @property
    def kits(self):
        return self.folder / "kits"

    @property
    def results(self):
        return json.loads((self.folder / "run" / "results.json").read_bytes())

    def enrol(self, *arguments):
        assert main(["enrol", str(self.kits), "--host", f"127.0.0.1:{self.port}", *arguments]) == 0

    def command(self, *arguments, **environment):
        _start_fork_server(self.preload)
        log = self.folder / f"{len(self.commands)}.log"
        self.commands.append(Command(log, arguments, environment))
        return self.commands[-1]

    def serve(self, *settings, out="run"):
        return self.command("serve", self.kits, *settings, f"out={self.folder / out}")

    def join(self, site, *settings, **environment):
        own = f"dataset.root={self.scans / site}", f"out={self.folder / site}", "device=cpu"
        return self.command("join", self.kits / site, *own, *settings, **environment)

    def sent_by(self, site):
        """Each message that it kept: its kind, its JSON fields, and its arrays."""
        for path in sorted((self.folder / site / "sent").glob("*.json")):
            payload = path.with_suffix(".safetensors")
            arrays = load_file(payload) if payload.exists() else {}
            yield path.stem.split("-")[1], json.loads(path.read_bytes()), arrays

    def card(self, site):
        return json.loads((self.folder / site / "model.json").read_bytes())

    def simulated(self, *settings):
        own = f"dataset.root={self.scans}", f"out={self.folder / 'simulated'}"
        chosen = [] if "experiment=sites" in settings else ["dataset=folder"]
        if not any(each.startswith("secure_aggregation") for each in settings):
            chosen.append("secure_aggregation=true")  # as under `serve`
        self.command(*chosen, *settings, *own, "executor=inline", "device=cpu").ends()
        return json.loads((self.folder / "simulated" / "results.json").read_bytes())

    def has_trained(self, round):
        manifests = (self.folder / "run" / "checkpoint").glob("*/round-*.json")
        return any(int(path.stem.partition("-")[2]) >= round for path in manifests)
