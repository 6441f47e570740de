"""What real sites cost: `python -m benchmarks.sites`.

The parts `slow`, `crowd` and `latency` measure the transport alone, on loopback, with sites that
send each message back. `delay` and `memory` run whole studies. All need nats-server, and `delay`
needs root and iproute2: its line joins two network namespaces of its own.
"""

import argparse
import fcntl
import json
import math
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
from fednas.study.hub import Hub, open_hub
from fednas.study.kits import enrol
from tests.study.lines import Direction, Line, echoing, envelope
from tests.study.studies import FORKS, QUIET, Study, free_port, wait_until, write_scans

SUPERNET = "mode=personalized model.channels=16 model.cells=8 batch_size=32 dataset.image_size=32"
IMAGES = 366  # a site's, of which 256 train: four steps a round, where the paper's clients take 27
ROUNDS, CUT_AFTER, CUT_SECONDS, DELAY = 5, 3, 90, 0.05
TUNSETIFF, PLAIN_TUNNEL = 0x400454CA, 0x1001  # from linux/if_tun.h
ADDRESSES = ("10.213.0.1", "10.213.0.2")  # of the coordinator, and of the sites
FEDAVG = "mode=personalized baseline=fedavg model=cnn dataset.image_size=32 rounds=3 eval_every=3"

Row = tuple[str, str]


def site_names(count: int) -> list[str]:
    return [f"site{number}" for number in range(count)]


def wait_for_calls(hub: Hub, sites: list[str]) -> None:
    wait_until(lambda: all(hub.mailbox(site).has_connected for site in sites))


def echo_seconds(hub: Hub, sites: list[str], size: int) -> float:
    """Time one exchange of a message of `size` bytes with each site, and check what comes back."""
    sent = envelope(size)
    envelopes = [sent._replace(site=index) for index in range(len(sites))]
    start = time.monotonic()
    for answer in hub.exchange(sites, envelopes, None):
        assert answer == sent.message
    return time.monotonic() - start


def throttled(kits: Path, count: int, bits_per_second: float, size: int, cut_after: float) -> str:
    """Compare an exchange with the time that its bytes need on a line that the sites share."""
    sites = site_names(count)
    line = Line(Direction(bits_per_second, DELAY), Direction(bits_per_second, DELAY), cut_after)
    received_at: list[float] = []

    def reply(header: bytes, payload: bytes) -> tuple[bytes, bytes]:
        received_at.append(time.monotonic())
        return header, payload

    with (
        line.enrolled(kits, sites),
        open_hub(kits) as hub,
        echoing(*(kits / site for site in sites), reply=reply),
    ):
        wait_for_calls(hub, sites)
        start = time.monotonic()
        seconds = echo_seconds(hub, sites, size)
    # Each direction is timed by itself, since one site may send while another still receives.
    needed = 8 * count * size / bits_per_second
    down = max(received_at) - start
    up = start + seconds - min(received_at)
    return (
        f"{down / needed:.2f}× down and {up / needed:.2f}× up, of {needed:.0f} s; "
        f"{line.connections - count} reconnections"
    )


def slow(folder: Path) -> Iterator[Row]:
    cases = {
        "64 kbit/s, 1 MB": (1, 64e3, 10**6, math.inf),
        "The same, cut after every 250 KB": (1, 64e3, 10**6, 250e3),
        "400 kbit/s, 4 MB": (1, 400e3, 4 * 10**6, math.inf),
        "Six sites share 2 Mbit/s, 4 MB each": (6, 2e6, 4 * 10**6, math.inf),
        "The same, each cut after every 1 MB": (6, 2e6, 4 * 10**6, 1e6),
    }
    for number, (name, case) in enumerate(cases.items()):
        yield name, throttled(folder / str(number), *case)


def echo_until_killed(kits: list[Path]) -> None:
    with echoing(*kits):
        threading.Event().wait()


def crowd(folder: Path) -> Iterator[Row]:
    sites = site_names(100)
    enrol(folder, f"127.0.0.1:{free_port()}", sites)
    kits = [folder / site for site in sites]
    processes = [FORKS.Process(target=echo_until_killed, args=(kits[n::2],)) for n in range(2)]
    with open_hub(folder) as hub, ExitStack() as stack:
        for process in processes:
            process.start()
            stack.callback(process.kill)
        wait_for_calls(hub, sites)
        (server,) = servers_of(psutil.Process())
        seconds = max(echo_seconds(hub, sites, 12 * 10**6) for _ in range(3))
        assert server.is_running()
        status = Path(f"/proc/{server.pid}/status").read_text()
    peak_megabytes = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    dropped = (folder / "nats-server.log").read_text().count("Slow Consumer")
    yield (
        "100 sites, 12 MB each way",
        f"{seconds:.0f} s, the slowest of three; {dropped} connections dropped; "
        f"nats-server peaks at {peak_megabytes:.0f} MB",
    )


def latency(folder: Path) -> Iterator[Row]:
    sites = site_names(4)
    for one_way in (0, DELAY):
        kits = folder / str(one_way)
        with (
            Line(Direction(delay=one_way), Direction(delay=one_way)).enrolled(kits, sites),
            open_hub(kits) as hub,
            echoing(*(kits / site for site in sites)),
        ):
            wait_for_calls(hub, sites)
            seconds = median(echo_seconds(hub, sites, 10_000) for _ in range(100))
        name = f"An exchange of 10 KB with four sites, {2000 * one_way:.0f} ms there and back"
        yield name, f"{1000 * seconds:.0f} ms"


def servers_of(coordinator: psutil.Process) -> list[psutil.Process]:
    return [child for child in coordinator.children() if child.name() == "nats-server"]


def shell(command: str) -> None:
    subprocess.run(command.split(), check=True)


def carry(source: int, target: int, cut: threading.Event) -> None:
    """Pass packets on after a delay. Not every kernel has netem, which would do the same."""
    waiting: deque[tuple[float, bytes]] = deque()
    with suppress(OSError):  # the line has been taken down
        while True:
            if select.select([source], [], [], 0.001 if waiting else 0.1)[0]:
                waiting.append((time.monotonic() + DELAY, os.read(source, 2**16)))
            while waiting and waiting[0][0] <= time.monotonic():
                _, packet = waiting.popleft()
                if packet and not cut.is_set():
                    os.write(target, packet)


@contextmanager
def delayed_line(cut: threading.Event) -> Iterator[list[str]]:
    """Join two new network namespaces by a delayed line, and give their names."""
    spaces = [f"fednas{os.getpid()}{end}" for end in "ab"]
    ends = []
    with ExitStack() as stack:
        for space, address in zip(spaces, ADDRESSES, strict=True):
            shell(f"ip netns add {space}")
            stack.callback(shell, f"ip netns delete {space}")
            end = os.open("/dev/net/tun", os.O_RDWR)
            ends.append(end)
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
    cut = threading.Event()
    with delayed_line(cut) as (hub, far):
        data = "dataset=folder", f"dataset.root={study.scans}", "executor=processes", "device=cpu"
        started(hub, *settings, *data, f"out={folder / 'simulated'}").wait()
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
    real_seconds, simulated_seconds = (
        median(run.times["search", round]["seconds"] for round in range(2, CUT_AFTER + 1))
        for run in (real, simulated)
    )
    both = f"{real_seconds:.1f} s against {simulated_seconds:.1f} s"
    yield "A round of the paper's supernet", f"{real_seconds / simulated_seconds:.2f}× ({both})"
    after = real.times["search", CUT_AFTER + 1]["seconds"] - CUT_SECONDS
    yield f"A round with the line cut for {CUT_SECONDS} s", f"ends {after:.0f} s after it is back"
    same = real.results["state_sha256"] == simulated.results["state_sha256"]
    yield "That study's bits against its simulation's", "equal" if same else "different"


def peak_memories(folder: Path, count: int) -> tuple[int, int]:
    """Run a study, and give the peak bytes of its coordinator and of its server."""
    sites = dict.fromkeys(site_names(count), "ab")
    study = Study(folder, write_scans(folder / "scans", sites, side=32))
    enrol(study.kits, f"127.0.0.1:{study.port}", list(sites))
    serve = study.serve(*FEDAVG.split(), *QUIET)
    coordinator_peak = server_peak = 0
    joined = [study.join(site, "--wait", "600") for site in sites]
    process = psutil.Process(serve.process.pid)
    while serve.process.is_alive():
        with suppress(psutil.Error):
            coordinator_peak = max(coordinator_peak, process.memory_info().rss)
            for server in servers_of(process):
                server_peak = max(server_peak, server.memory_info().rss)
        time.sleep(0.05)
    for command in (serve, *joined):
        command.ends()
    assert len(json.loads((folder / "run" / "results.json").read_bytes())["clients"]) == count
    return coordinator_peak, server_peak


def memory(folder: Path) -> Iterator[Row]:
    peaks = (peak_memories(folder / str(count), count) for count in (5, 50))
    for name, few, many in zip(("the coordinator", "nats-server"), *peaks, strict=True):
        result = f"{many / few:.2f}× ({many / 1e6:.0f} MB against {few / 1e6:.0f} MB)"
        yield f"Peak memory of {name}, 50 sites against 5", result


def main() -> None:
    parts = {part.__name__: part for part in (slow, crowd, latency, delay, memory)}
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
