"""One training step, against the plain networks in tests/: `python -m benchmarks.step`.

docs/results.md quotes its tables. A time is the quickest step's, in CPU seconds on one
thread. Each case runs in a process of its own, so that its peak memory is its own too.
"""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fednas.data.batches import Batch
from fednas.learners.search import ADAM_BETAS, SearchLearner, SearchRules
from fednas.learners.supervised import Learner
from fednas.learners.training import Precision, Training
from fednas.models.architecture import Dense, Partial, Sampled, SearchNetwork
from fednas.models.derived import DerivedNetwork
from fednas.models.levels import portable
from fednas.models.spec import NetworkSpec
from fednas.seeding import CPU
from fednas.site.drivers import device_name
from fednas.spaces.genotype import PUBLISHED
from tests.models import plain

RELAXATIONS = {"dense": Dense, "partial": Partial, "sampled": Sampled}
GENOTYPE, DROP_PATH, CLASSES = PUBLISHED["FedNAS_V1"], 0.2, 10
ENOUGH_SECONDS, ENOUGH_STEPS = 4.0, 8  # after the first step; either ends a case
Step = Callable[[int], None]  # takes the batch size


@dataclass(frozen=True)
class Case:
    network: str  # a relaxation, or "derived"
    channels: int
    cells: int
    side: int
    batch: int
    level: int = 2  # 0 is the plain network
    precision: Precision = "float32"
    compile: bool = False
    device: str = "cpu"
    simultaneous: bool = False
    threads: int = 1

    @property
    def label(self) -> str:
        kind = "Derived" if self.network == "derived" else "Search"
        return f"{kind}, C={self.channels} L={self.cells}, {self.side} px, batch {self.batch}"

    @property
    def spec(self) -> NetworkSpec:
        return NetworkSpec(3, (self.side, self.side), CLASSES)

    @property
    def settings(self) -> Training:
        options: dict[str, Any] = {"precision": self.precision, "compile": self.compile}
        return Training(rounds=1, local_epochs=1, batch_size=self.batch, lr=0.025, **options)

    def draw(self, images: int) -> Batch:
        pixels = torch.randn(images, 3, self.side, self.side, device=self.device)
        return Batch(pixels, torch.randint(CLASSES, [images], device=self.device))


PAPER = Case("dense", 16, 8, 32, 16)
SMALL = Case("dense", 8, 3, 32, 16)
DIGITS = Case("dense", 8, 3, 8, 32)
LARGE = Case("dense", 8, 3, 224, 16)
DERIVED = Case("derived", 16, 8, 32, 32)
DERIVED_DIGITS = replace(DIGITS, network="derived")
CASES = PAPER, SMALL, DIGITS, LARGE, DERIVED, DERIVED_DIGITS


def fast_step(case: Case) -> Step:
    """The learners' own `training_step`."""
    shape = case.spec, case.channels, case.cells
    if case.network == "derived":
        learner = Learner(DerivedNetwork(*shape, GENOTYPE, DROP_PATH), case.settings)
    else:
        network = SearchNetwork(*shape, relaxation=RELAXATIONS[case.network])
        learner = SearchLearner(network, case.settings, SearchRules(simultaneous=case.simultaneous))
    learner.to(case.device).configure_optimizers()

    def step(images: int) -> None:
        batches = case.draw(images), case.draw(images)
        with portable() if case.level == 1 else nullcontext():
            learner.training_step(batches[0] if case.network == "derived" else batches)

    return step


def plain_step(case: Case, foreach: bool | None = None) -> Step:
    """MiLeNAS as its authors take it, with `autograd.grad` for α. A GPU would use `foreach`."""
    shape, settings, rules = (case.spec, case.channels, case.cells), case.settings, SearchRules()
    searches, architecture = case.network != "derived", Dense()
    network = (
        plain.Supernet(*shape) if searches else plain.DerivedNetwork(*shape, GENOTYPE, DROP_PATH)
    )
    weights, alpha = list(network.to(case.device).parameters()), architecture.to(case.device).alpha
    sgd = torch.optim.SGD(
        weights, settings.lr, settings.momentum, weight_decay=settings.weight_decay, foreach=foreach
    )
    adam = torch.optim.Adam([alpha], rules.alpha_lr, ADAM_BETAS, 1e-8, rules.alpha_weight_decay)

    def loss(batch: Batch) -> Tensor:
        logits = network(batch.images, architecture()) if searches else network(batch.images)
        return F.cross_entropy(logits, batch.labels)

    def step(images: int) -> None:
        w_batch, alpha_batch = case.draw(images), case.draw(images)
        if searches:
            (first,) = torch.autograd.grad(loss(w_batch), alpha)
            (second,) = torch.autograd.grad(loss(alpha_batch), alpha)
            alpha.grad = rules.train_weight * first + second
            adam.step()
        sgd.zero_grad()
        loss(w_batch).backward()
        nn.utils.clip_grad_norm_(weights, 5.0, foreach=foreach)
        sgd.step()

    return step


class Measurement(NamedTuple):
    seconds: float
    megabytes: float  # how far the steps raise the process's peak, beyond libraries and weights
    first_seconds: float  # wall time, with any compiling


def peak_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def measure_here(case: Case) -> Measurement:
    torch.set_num_threads(case.threads)
    torch.manual_seed(0)
    clock = time.process_time if case.threads == 1 else time.perf_counter
    build = plain_step if case.level == 0 else fast_step
    # A tiny network first, so that loading the libraries and kernels does not count as memory.
    tiny = build(replace(case, channels=4, cells=3, side=8, compile=False))
    tiny(2)
    step = build(case)
    before, times = psutil.Process().memory_info().rss, list[float]()
    started = time.perf_counter()
    while len(times) < 2 or (sum(times[1:]) < ENOUGH_SECONDS and len(times) < ENOUGH_STEPS):
        began = clock()
        step(case.batch)
        times.append(clock() - began)
        if len(times) == 1:
            first = time.perf_counter() - started
    return Measurement(min(times), (peak_bytes() - before) / 1e6, first)


@cache
def measure(case: Case) -> Measurement:
    if "forkserver" in multiprocessing.get_all_start_methods():
        context: Any = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["fednas.learners.search", "torch._dynamo"])  # slow imports
    else:
        context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(measure_here, case).result()


class Counter(TorchDispatchMode):
    everything = computing = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.everything += 1
        self.computing += not op.is_view
        return op(*args, **(kwargs or {}))


def dispatched(step: Step) -> tuple[int, int]:
    """Without oneDNN, level 1 makes the calls that it makes on a GPU."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        step(2)  # the optimizers make their state
        with Counter() as counter:
            step(2)
    return counter.everything, counter.computing


def table(title: str, header: str, rows: Iterable[Iterable[str]]) -> None:
    print(f"\n### {title}\n\n| {header} |\n|{'---|' * (header.count('|') + 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def speed(case: Case, base: Case) -> str:
    seconds = measure(case).seconds
    return f"{case.batch / seconds:.1f} ({measure(base).seconds / seconds:.1f}×)"


def memory(case: Case, base: Case) -> str:
    megabytes = measure(case).megabytes
    return f"{megabytes:,.0f} ({megabytes / max(measure(base).megabytes, 1):.2f}×)"


def levels() -> None:
    def rows(show: Callable[[Case, Case], str], cases: Iterable[Case]) -> Iterable[list[str]]:
        for case in cases:
            each = [replace(case, level=level) for level in range(3)]
            yield [case.label, *(show(one, each[0]) for one in each)]

    header = "Step | Plain | Level 1 | Level 2"
    table("Images per second", header, rows(speed, CASES))
    table("Peak memory of a step, in MB", header, rows(memory, (PAPER, SMALL, LARGE, DERIVED)))


def dispatches() -> None:
    torch.set_num_threads(1)
    case = replace(PAPER, channels=2, side=8, level=1)  # the counts depend on neither
    counts = zip(dispatched(plain_step(case, True)), dispatched(fast_step(case)), strict=True)
    table(
        f"Operations dispatched by a search step at L={case.cells}, on the path that a GPU takes",
        "Counting | Plain | Level 1",
        (
            [name, f"{before:,}", f"{after:,} ({after / before:.2f}×)"]
            for name, (before, after) in zip(("All", "All but views"), counts, strict=True)
        ),
    )


def relaxations() -> None:
    def row(name: str) -> list[str]:
        case = replace(PAPER, network=name)
        seconds = measure(case).seconds
        share = seconds / measure(PAPER).seconds
        return [f"`{name}`", f"{seconds:.2f} ({share:.2f}×)", memory(case, PAPER)]

    table(PAPER.label, "`search` | Seconds a step | Peak memory, MB", map(row, RELAXATIONS))


def simultaneous() -> None:
    def row(case: Case) -> list[str]:
        both, plain_case = replace(case, simultaneous=True), replace(case, level=0)
        return [case.label, *(speed(each, plain_case) for each in (plain_case, case, both))]

    header = "Step | Plain | Three passes | `search.simultaneous`"
    table("Images per second, with two passes a step", header, map(row, (PAPER, SMALL)))


def threads() -> None:
    def row(case: Case) -> list[str]:
        return [case.label, *(speed(replace(case, threads=count), case) for count in (1, 2))]

    header = "Step | One thread | Two threads"
    table("Images per second, by the clock", header, map(row, (PAPER, SMALL, DERIVED)))


def option(name: str, bases: Iterable[Case], **change: Any) -> None:
    def row(base: Case) -> list[str]:
        seconds, _, first = measure(replace(base, **change))
        gains = [measure(replace(base, level=level)).seconds / seconds for level in (1, 2)]
        rate = f"{base.batch / seconds:.1f}"
        return [base.label, rate, *(f"{gain:.2f}×" for gain in gains), f"{first:.1f}"]

    header = "Step | Images per second | Against level 1 | Against level 2 | First step, s"
    table(f"`{name}`", header, map(row, bases))


TABLES: dict[str, Callable[[], None]] = {
    "levels": levels,
    "dispatches": dispatches,
    "relaxations": relaxations,
    "simultaneous": simultaneous,
    "threads": threads,
    # Small cases, since a CPU without bfloat16 instructions takes minutes over the others.
    "bfloat16": lambda: option(
        "precision=bfloat16", [DIGITS, DERIVED_DIGITS], precision="bfloat16"
    ),
    "compile": lambda: option("compile=true", [DERIVED], compile=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=TABLES,
        default=[name for name in TABLES if name != "compile"],
        help="the tables to print; compile takes minutes, and runs only if named",
    )
    parser.add_argument("--device", default="cpu", help="cuda or cuda:N prints a GPU's tables")
    options = parser.parse_args()
    if options.device != "cpu":
        from benchmarks import gpu

        gpu.main(options.device)
        return
    print(
        f"{device_name(CPU)}, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}"
    )
    for name in options.only:
        TABLES[name]()


if __name__ == "__main__":
    main()
