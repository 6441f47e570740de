"""What real sites cost on top of their simulation: `python -m benchmarks.sites`.

It needs nats-server, and for the delayed line root and iproute2. That line joins two network
namespaces of its own, so nothing listens on this machine's addresses.
"""

import argparse
import fcntl
import json
import os
import select
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil

from fednas.config import HOME
from fednas.store.stored import StoredRun
from fednas.study.kits import enrol
from tests.study.studies import QUIET, Study, wait_until, write_scans

SUPERNET = "mode=personalized model.channels=16 model.cells=8 batch_size=32 dataset.image_size=32"
IMAGES = 366  # a site's, of which 256 train: four steps a round, where the paper's clients take 27
ROUNDS, CUT_AFTER, CUT_SECONDS, DELAY = 5, 3, 90, 0.05
TUNSETIFF, PLAIN_TUNNEL = 0x400454CA, 0x1001  # from linux/if_tun.h
ADDRESSES = ("10.213.0.1", "10.213.0.2")  # of the coordinator, and of the sites
CROWD = "mode=personalized baseline=fedavg model=cnn dataset.image_size=32 rounds=3 eval_every=3"

Row = tuple[str, str]


def shell(command: str) -> None:
    subprocess.run(command.split(), check=True)


def carry(source: int, target: int, cut: threading.Event) -> None:
    """Packets from one end to the other. Not every kernel has netem, which would do the same."""
    waiting: deque[tuple[float, bytes]] = deque()
    with suppress(OSError):  # the line has been taken down
        while True:
            if select.select([source], [], [], 0.001 if waiting else 0.1)[0]:
                waiting.append((time.monotonic() + DELAY, os.read(source, 2**16)))
            while waiting and waiting[0][0] <= time.monotonic():
                if (packet := waiting.popleft()[1]) and not cut.is_set():
                    os.write(target, packet)


@contextmanager
def delayed_line(cut: threading.Event) -> Iterator[list[str]]:
    """Gives the two namespaces."""
    spaces, ends = [f"fednas{os.getpid()}{end}" for end in "ab"], []
    with ExitStack() as stack:
        for space, address in zip(spaces, ADDRESSES, strict=True):
            shell(f"ip netns add {space}")
            stack.callback(shell, f"ip netns delete {space}")
            ends.append(end := os.open("/dev/net/tun", os.O_RDWR))
            stack.callback(os.close, end)
            fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH", space.encode(), PLAIN_TUNNEL))
            shell(f"ip link set {space} netns {space}")
            shell(f"ip -n {space} address add {address}/30 dev {space}")
            shell(f"ip -n {space} link set lo up")
            shell(f"ip -n {space} link set {space} up txqueuelen 10000")
        for source, target in (ends, ends[::-1]):
            threading.Thread(target=carry, args=(source, target, cut), daemon=True).start()
        yield spaces


def started(space: str, *arguments: object) -> subprocess.Popen[bytes]:
    command = ["ip", "netns", "exec", space, sys.executable, HOME / "run.py", *arguments]
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)


def delay(folder: Path) -> Iterator[Row]:
    sites = dict.fromkeys(("north", "south"), "abcd")
    study = Study(folder, write_scans(folder / "scans", sites, IMAGES, side=32))
    settings = (*SUPERNET.split(), *QUIET, f"rounds={ROUNDS}", "eval_every=100")
    enrol(study.kits, f"{ADDRESSES[0]}:443", list(sites))
    with delayed_line(cut := threading.Event()) as (hub, far):
        own = "dataset=folder", f"dataset.root={study.scans}", "executor=processes", "device=cpu"
        started(hub, *settings, *own, f"out={folder / 'simulated'}").wait()
        commands = [started(hub, "serve", study.kits, *settings, f"out={folder / 'run'}")]
        for site in sites:
            places = f"dataset.root={study.scans / site}", f"out={folder / site}"
            commands.append(started(far, "join", study.kits / site, *places, "device=cpu"))
        wait_until(lambda: study.has_trained(CUT_AFTER), 3600)
        cut.set()  # without a word to anyone
        time.sleep(CUT_SECONDS)
        cut.clear()
        for command in commands:
            command.wait()

    real, simulated = StoredRun(folder / "run"), StoredRun(folder / "simulated")
    ours, its = (
        median(run.times["search", round]["seconds"] for round in range(2, CUT_AFTER + 1))
        for run in (real, simulated)
    )
    yield "A round of the paper's supernet", f"{ours / its:.2f}× ({ours:.1f} s against {its:.1f} s)"
    after = real.times["search", CUT_AFTER + 1]["seconds"] - CUT_SECONDS
    yield f"A round with the line cut for {CUT_SECONDS} s", f"ends {after:.0f} s after it is back"
    same = real.results["state_sha256"] == simulated.results["state_sha256"]
    yield "That study's bits against its simulation's", "equal" if same else "different"


def peak_memories(folder: Path, count: int) -> tuple[int, int]:
    """Of the coordinator, and of its server."""
    sites = {f"site{number}": "ab" for number in range(count)}
    study = Study(folder, write_scans(folder / "scans", sites, side=32))
    enrol(study.kits, f"127.0.0.1:{study.port}", list(sites))
    serve, own, server = study.serve(*CROWD.split(), *QUIET), 0, 0
    joined = [study.join(site, "--wait", "600") for site in sites]
    process = psutil.Process(serve.process.pid)
    while serve.process.is_alive():
        with suppress(psutil.Error):
            own = max(own, process.memory_info().rss)
            for child in (each for each in process.children() if each.name() == "nats-server"):
                server = max(server, child.memory_info().rss)
        time.sleep(0.05)
    for command in (serve, *joined):
        command.ends()
    assert len(json.loads((folder / "run" / "results.json").read_bytes())["clients"]) == count
    return own, server


def memory(folder: Path) -> Iterator[Row]:
    peaks = (peak_memories(folder / str(count), count) for count in (5, 50))
    for name, few, many in zip(("the coordinator", "nats-server"), *peaks, strict=True):
        result = f"{many / few:.2f}× ({many / 1e6:.0f} MB against {few / 1e6:.0f} MB)"
        yield f"Peak memory of {name}, 50 sites against 5", result


def main() -> None:
    parts = {part.__name__: part for part in (delay, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print("| Measure | Result |\n|---|---|")
    for name in [only] if only else parts:
        with TemporaryDirectory() as folder:
            for row in parts[name](Path(folder)):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
