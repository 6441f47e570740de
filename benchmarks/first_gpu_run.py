"""Try FedNAS on a new GPU, and time it: `python -m benchmarks.first_gpu_run --out DIR`.

The first steps ask whether it works, and the later ones where the time goes. Each runs the real
command in a process of its own, and a failed step does not stop the next. DIR gets findings.json,
findings.md and log.txt after every step. The same command goes on with the steps that have not
passed. All images and weights are random stand-ins, so no accuracy here means anything.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
import torch

from benchmarks import stand_ins
from fednas.federation.executors.devices import has_exclusive_gpu
from fednas.store.stored import StoredRun

REPOSITORY = Path(__file__).parents[1]
BASELINES = sorted(path.stem for path in (REPOSITORY / "conf/baseline").glob("*.yaml"))
LINES_OF_A_FAILURE = 25


class Failed(Exception):
    """A step did not do what it should. The message says what it did."""


class Skipped(Exception):
    """A step cannot be tried here. The message says why."""


@dataclass
class Finding:
    status: str  # passed, failed or skipped
    seconds: float
    text: str


@dataclass(frozen=True)
class Size:
    """How large the runs are."""

    images: int  # over five clients
    side: int  # of those images, in pixels
    settings: str  # for the runs on them
    gld23k: str  # what the gld23k run changes in the paper's settings
    backbone: str
    backbone_side: int


FULL = Size(
    images=2_300,
    side=32,
    settings="model.channels=16 model.cells=8 baseline_model=resnet18",
    gld23k="rounds=2",
    backbone="vit_small_patch14_dinov2.lvd142m",
    backbone_side=112,
)
TINY = Size(
    images=200,
    side=8,
    settings="model.channels=4 model.cells=1 baseline_model=resnet8",
    gld23k="rounds=1 dataset.limit=300 dataset.image_size=8 model.channels=4 model.cells=1",
    backbone="test_vit.r160_in1k",
    backbone_side=32,
)


@dataclass
class Trial:
    """Starts the steps' processes. This one never uses the GPU, which may admit only one."""

    device: str
    size: Size
    splits: Path | None  # the folder of gld23k's split files
    work: Path  # for stand-ins, caches and runs, which are deleted at the end
    log: Path
    deadline: float = 0.0  # of the current step, by time.monotonic

    @contextmanager
    def started(self, *arguments: str) -> Iterator[psutil.Popen]:
        """Start Python with its output in the log. It and its children end with the block."""
        environment = os.environ | {"FEDNAS_TRACEBACK": "1", "FEDNAS_TEST_GPU": "1"}
        environment |= {"FEDNAS_CACHE": str(self.work / "cache"), "PYTHONUNBUFFERED": "1"}
        with self.log.open("a", encoding="utf-8") as log:
            print(f"$ python {shlex.join(arguments)}", file=log, flush=True)
            process = psutil.Popen(
                [sys.executable, *arguments],
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=REPOSITORY,
                env=environment,
            )
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            process.wait()

    def python(self, *arguments: str) -> str:
        """Run Python to its end, and give what it printed."""
        start = self.log.stat().st_size
        with self.started(*arguments) as process:
            try:
                code = process.wait(max(0, self.deadline - time.monotonic()))
                problem = f"It ended with code {code}." if code else None
            except psutil.TimeoutExpired:
                problem = "It ran out of time."
        output = self.log.read_bytes()[start:].decode(errors="replace")
        if problem:
            raise Failed("\n".join([problem, *output.splitlines()[-LINES_OF_A_FAILURE:]]))
        return output

    def command(self, name: str, settings: str, *paths: str) -> list[str]:
        """Build the arguments of a run in the folder `name`. `paths` are settings kept whole."""
        common = f"device={self.device}", "logger=none", "report=false", f"out={self.work / name}"
        return ["run.py", *settings.split(), *paths, *common]

    def on_noise(self, name: str, settings: str) -> list[str]:
        """Build the arguments of a personalized run on five clients with random images."""
        data = f"dataset=npz dataset.image_size={self.size.side} partition=iid partition.clients=5"
        training = f"mode=personalized lr=0.003 batch_size=32 eval_every=100 {self.size.settings}"
        return self.command(name, f"{data} {training} {settings}", f"dataset.root={self.noise}")

    @cached_property
    def noise(self) -> Path:
        stand_ins.write_noise(self.work / "noise.npz", self.size.images, self.size.side)
        return self.work / "noise.npz"


def check(trial: Trial) -> str:
    brief = ["--brief"] if trial.size == TINY else []
    return trial.python("run.py", "check", f"device={trial.device}", *brief)


def tests(trial: Trial) -> str:
    """Run what `make test-gpu` does."""
    if trial.device == "cpu":
        raise Skipped("These tests need an NVIDIA GPU.")
    processes = "0" if has_exclusive_gpu(torch.device(trial.device)) else "4"
    return trial.python("-m", "pytest", "-q", "--tb=short", "-n", processes, "tests/gpu")


def gld23k(trial: Trial) -> str:
    if trial.splits is None:
        raise Skipped("Give --gld23k, the folder of the official split files.")
    root = trial.work / "gld23k-images"
    stand_ins.write_gld23k(root, trial.splits, side=16)
    settings = f"dataset=gld23k mode=personalized {trial.size.gld23k}"
    return trial.python(*trial.command("gld23k", settings, f"dataset.root={root}"))


def sweep(trial: Trial) -> str:
    return trial.python(*trial.on_noise("sweep", "-m rounds=1 baseline=fedavg,ditto"))


def resume(trial: Trial) -> str:
    """Kill a run after its first round, and give the same command again."""
    command = trial.on_noise("resume", "rounds=6 baseline=random")
    with trial.started(*command) as process:
        while not any((trial.work / "resume").glob("checkpoint/*/round-*[1-9].json")):
            if process.poll() is not None or time.monotonic() > trial.deadline:
                raise Failed("No round was finished before the kill. See log.txt.")
            time.sleep(0.01)
    output = trial.python(*command)
    if "Continuing the" not in output:
        raise Failed(f"The second command did not continue the first.\n{output}")
    return output


def workers(trial: Trial) -> str:
    """Let `executor=auto` decide. The tiny run is too short for that, so it asks for two."""
    if has_exclusive_gpu(torch.device(trial.device)):
        raise Skipped("The GPU is in exclusive mode, and admits one process.")
    count = "2" if trial.size == TINY else "null"
    settings = f"rounds=3 executor=auto executor.workers={count}"
    output = trial.python(*trial.on_noise("workers", settings))
    if count == "null" and not re.search(r"Starting \d+ workers", output):
        raise Failed(f"executor=auto started no workers.\n{output}")
    return output + _round_times(StoredRun(trial.work / "workers"))


def bfloat16(trial: Trial) -> str:
    return _timed_rounds(trial, "bfloat16", "precision=bfloat16")


def lora(trial: Trial) -> str:
    size, weights = trial.size, trial.work / "weights"
    stand_ins.write_weights(weights, size.backbone)
    settings = (
        "experiment=sites dataset=npz partition=iid partition.clients=5 tuning=lora "
        f"dataset.image_size={size.backbone_side} space.sizes=[{size.backbone_side}] "
        f"space.architectures=[{size.backbone}]"
    )
    paths = f"dataset.root={trial.noise}", f"pretrained={weights}"
    return trial.python(*trial.command("lora", settings, *paths))


def step_times(trial: Trial) -> str:
    if trial.size == TINY:
        raise Skipped("benchmarks.step has no tiny size.")
    return trial.python("-m", "benchmarks.step", "--device", trial.device)


def floor(trial: Trial) -> str:
    tiny = ["--tiny"] if trial.size == TINY else []
    return trial.python("-m", "benchmarks.floor", "--device", trial.device, *tiny)


def rounds(baseline: str, trial: Trial) -> str:
    return _timed_rounds(trial, f"rounds-{baseline}", f"baseline={baseline}")


def _timed_rounds(trial: Trial, name: str, settings: str) -> str:
    trial.python(*trial.on_noise(name, f"rounds=3 executor=inline {settings}"))
    return _round_times(StoredRun(trial.work / name))


def _round_times(run: StoredRun) -> str:
    """Describe the rounds' costs. The first warms up, and the last one's work includes scoring."""
    times = list(run.times.values())
    seconds = [row["seconds"] for row in times]
    images = sum(client["train"] for client in run.results["clients"])
    sent = run.metrics[1]["bytes_up"] + run.metrics[1]["bytes_down"]
    return (
        f"{run.results['model']}: {median(seconds[1:]):.2f} s a round of {images:,} images, "
        f"after {seconds[0]:.2f} s for the first. A round has {times[1]['macs']:.3g} "
        f"multiply-accumulates, and sends {sent / 1e6:,.1f} MB."
    )


STEPS: dict[str, Callable[[Trial], str]] = {
    step.__name__: step
    for step in (check, tests, gld23k, sweep, resume, workers, bfloat16, lora, step_times, floor)
} | {f"rounds-{baseline}": partial(rounds, baseline) for baseline in BASELINES}


def attempt(step: Callable[[Trial], str], trial: Trial) -> Finding:
    started = time.monotonic()
    try:
        status, text = "passed", step(trial)
    except Skipped as reason:
        status, text = "skipped", str(reason)
    except Exception as error:  # whatever it was, the other steps still get their turn
        status, text = "failed", str(error) if isinstance(error, Failed) else repr(error)
    return Finding(status, round(time.monotonic() - started, 1), text.strip())


def save(out: Path, setup: dict[str, object], findings: dict[str, Finding]) -> None:
    steps = {name: asdict(finding) for name, finding in findings.items()}
    partial_file = out / "findings.partial"
    partial_file.write_text(json.dumps({"setup": setup, "steps": steps}, indent=1), "utf-8")
    partial_file.replace(out / "findings.json")
    sections = (
        f"## {name}: {finding.status}, {finding.seconds:g} s\n\n```\n{finding.text}\n```\n"
        for name, finding in findings.items()
    )
    (out / "findings.md").write_text("\n".join(sections), "utf-8")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the findings")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu")
    parser.add_argument("--gld23k", type=Path, help="the folder of gld23k's two split files")
    parser.add_argument("--tiny", action="store_true", help="small runs, to try this script")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS), metavar="STEP")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="for all steps")
    parser.add_argument("--step-minutes", type=float, default=5, help="for any one step")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    end, out = time.monotonic() + 60 * options.minutes, options.out.absolute()
    setup: dict[str, object] = {"device": options.device, "tiny": options.tiny}
    out.mkdir(parents=True, exist_ok=True)
    (out / "log.txt").touch()
    findings: dict[str, Finding] = {}
    if (out / "findings.json").exists():
        stored = json.loads((out / "findings.json").read_bytes())
        if stored["setup"] != setup:
            sys.exit(f"{out} holds findings for {stored['setup']}. Give another --out.")
        findings = {name: Finding(**fields) for name, fields in stored["steps"].items()}

    passed = {name for name, finding in findings.items() if finding.status == "passed"}
    # Untried steps come first, so that one which always runs out of time cannot starve them.
    pending = sorted((x for x in options.only if x not in passed), key=findings.__contains__)
    with TemporaryDirectory(ignore_cleanup_errors=True) as work:
        size = TINY if options.tiny else FULL
        trial = Trial(options.device, size, options.gld23k, Path(work), out / "log.txt")
        while pending and time.monotonic() < end:
            name = pending.pop(0)
            trial.deadline = min(end, time.monotonic() + 60 * options.step_minutes)
            findings[name] = attempt(STEPS[name], trial)
            save(out, setup, findings)
            print(f"{name:20} {findings[name].status:8} {findings[name].seconds:g} s", flush=True)
    if pending:
        print(f"The time is up. The same command goes on with {', '.join(pending)}.")
    failed = any(finding.status == "failed" for finding in findings.values())
    return 1 if pending or failed else 0


if __name__ == "__main__":
    sys.exit(main())
