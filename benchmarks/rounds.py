"""What federating costs on top of training: `python -m benchmarks.rounds`.

Each figure comes from real runs, with their checkpoints and metrics, on random 32 px images:
the time and the memory do not depend on what an image shows.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from fednas.config import composed
from fednas.config.settings import Settings
from fednas.console import console
from fednas.data.batches import Feed
from fednas.data.images import ImageSet, Pixels, Shard
from fednas.data.reader import Reader
from fednas.federation.executors import resources
from fednas.federation.federated import Federated
from fednas.planning.plan import Plan
from fednas.planning.simulation import Simulation
from fednas.running.experiment import run_experiment
from fednas.seeding import CPU
from fednas.store.checkpoint import Checkpoints
from fednas.tracking.logger import Logger, Tracker

COMMON = "dataset=cifar10 partition=iid device=cpu logger=none report=false local_epochs=1 lr=0.01"
ENDLESS = "rounds=1000 eval_every=1000"
SUPERNET = f"{ENDLESS} batch_size=16 model.channels=8 model.cells=3 partition.clients=4"
SUPERNET_IMAGES = 4 * 142  # a tenth is held out, which leaves each client four steps
CROWD = "partition.clients=1000 clients_per_round=50"
CNN = f"{ENDLESS} batch_size=32 baseline=fedavg model=cnn {CROWD}"
CNN_IMAGES = 1000 * 56  # 50 each to train on
TIMED_ROUNDS = 3

Row = tuple[str, str]  # a measure and its result
Clock = Callable[[], float]


class Noise(Reader):
    def read(self) -> ImageSet:
        assert self.root is not None
        assert self.limit is not None
        path, rows = Path(self.root, "pixels.npy"), np.arange(self.limit)
        if not path.exists():
            rng = np.random.default_rng(0)
            np.save(path, rng.integers(256, size=(self.limit, 3, *self.size), dtype=np.uint8))
        everything = Shard(rows, rows % 10)
        return ImageSet(Pixels(path, "noise"), tuple("0123456789"), everything, everything[:10])


@contextmanager
def experiment(overrides: str, images: int) -> Iterator[Settings]:
    torch.set_num_threads(1)
    console.quiet = True
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        arguments = f"{COMMON} executor=inline {overrides}".split()
        settings = Settings.checked(composed([*arguments, f"out={Path(folder, 'run')}"]))
        noise = Noise(root=folder, limit=images, image_size=32, augment=settings.dataset.augment)
        yield settings.model_copy(update={"dataset": noise})


def round_seconds(
    settings: Settings, clock: Clock, between: Callable[[int], None] = lambda round: None
) -> list[float]:
    """Times rounds from report to report. The first, which warms up, is left out."""
    starts: list[float] = []
    ends: list[float] = []

    class Enough(Exception):
        pass

    class Stopwatch(Tracker):
        def log_round(self, phase: str, row: Mapping[str, Any]) -> None:
            ends.append(clock())
            between(row["round"])
            if row["round"] > TIMED_ROUNDS:
                raise Enough
            starts.append(clock())

    class Timing(Logger):
        @contextmanager
        def track(self, folder: Path, config: Mapping[str, Any]) -> Iterator[Tracker]:
            yield Stopwatch()

    with suppress(Enough):
        run_experiment(settings.model_copy(update={"logger": Timing()}))
    return [end - start for start, end in zip(starts, ends[1:], strict=True)]


class BareLoop:
    """The same steps on one model, on batches made beforehand: no Trainer, server or disk."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        sites = Simulation(settings)
        stage = Plan(settings, sites.roster).stages[0]
        assert isinstance(stage, Federated)
        self.stage, self.federation, self.clock = stage, sites.federation, clock
        self.learner = stage.learner
        self.learner.configure_optimizers()
        self.seconds: list[float] = []

    def repeat(self, round: int) -> None:
        blueprint, pixels = self.stage.blueprints[0], self.federation.images.pixels.open()
        batching = blueprint.augment, blueprint.training.batch_size, CPU, blueprint.seed
        batches: list[Any] = []
        for member in self.stage.server.sample(self.stage.members, round):
            images = self.federation.clients[member.index].train
            feed = Feed(pixels, images, *batching, member.index)
            batches += self.learner.batches(feed.keyed("train", round, 0))
        started = self.clock()
        for batch in batches:
            self.learner.training_step(batch)
        self.seconds.append(self.clock() - started)


def against_bare_loop(overrides: str, images: int, clock: Clock) -> tuple[str, str]:
    """The ratio, and the checkpoints' share. The two loops take turns, so that drift cancels."""
    saves: list[float] = []
    save = Checkpoints.save

    def timed_save(*arguments: Any) -> None:
        started = clock()
        save(*arguments)
        saves.append(clock() - started)

    with experiment(overrides, images) as settings, patch.object(Checkpoints, "save", timed_save):
        bare = BareLoop(settings, clock)
        rounds = round_seconds(settings, clock, bare.repeat)
    ratio = median(ours / plain for ours, plain in zip(rounds, bare.seconds[1:], strict=True))
    share = sum(saves[1:]) / sum(rounds)
    return f"{ratio:.2f}× ({median(rounds):.2f} s a round)", f"{share:.1%}"


def overhead(clock: Clock) -> Iterator[Row]:
    ratio, share = against_bare_loop(SUPERNET, SUPERNET_IMAGES, clock)
    yield "A round against a bare loop: supernet, C=8 L=3, 4 clients", ratio
    yield "Checkpoints' share of those rounds", share
    ratio, _ = against_bare_loop(CNN, CNN_IMAGES, clock)
    yield "A round against a bare loop: `cnn`, 50 of 1,000 clients", ratio


def workers(_: Clock) -> Iterator[Row]:
    seconds = []
    for executor in ("executor=inline", "executor=processes executor.workers=2"):
        with experiment(f"{SUPERNET} {executor}", SUPERNET_IMAGES) as settings:
            seconds.append(median(round_seconds(settings, time.perf_counter)))
    one, two = seconds
    result = f"{one / two:.2f}× ({two:.2f} s against {one:.2f} s)"
    yield "Two workers against one: that supernet", result


def peak_of_run(baseline: str, clients: int, rounds: int) -> int:
    sizes = f"partition.clients={clients} clients_per_round={clients} rounds={rounds}"
    overrides = f"mode=personalized baseline={baseline} model=cnn batch_size=8 eval_every=2 {sizes}"
    with experiment(overrides, images=360) as settings:
        run_experiment(settings)
    return resources.peak_memory()


def memory(_: Clock) -> Iterator[Row]:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(2, resources.cores()), spawn, max_tasks_per_child=1) as fresh:
        for baseline in ("fedavg", "ditto"):
            longer, small, wider = fresh.map(peak_of_run, [baseline] * 3, (3, 3, 30), (20, 2, 2))
            for what, peak in (("30 clients against 3", wider), ("20 rounds against 2", longer)):
                result = f"{peak / small:.2f}× ({peak / 1e6:.0f} MB against {small / 1e6:.0f} MB)"
                yield f"Peak memory, {what}: `{baseline}` on `cnn`", result


def main() -> None:
    parts = {part.__name__: part for part in (workers, overhead, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--cpu-time", action="store_true", help="for overhead on a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    print("| Measure | Result |\n|---|---|")
    for name in [options.only] if options.only else parts:
        for row in parts[name](clock):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
