"""Compares the personalized methods on equal terms. The same command continues it.

Every method tries the same number of settings on seed 0, and repeats the one that validation chose
on two more seeds. The baseline that validation ranks first is also given FedNAS's time.
"""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

import fednas
from fednas.cli import main as command
from fednas.report import comparison
from fednas.report.discovery import find_runs
from fednas.report.trial import Trial

Point = dict[str, float]

TRIES = 7  # the start, and a step each way in up to three keys
SEEDS = (0, 1, 2)
RATES = {"lr": 0.15, "adapt_lr": 0.05}
# What makes each method, and where its tuning starts. The starts come from trials on seed 0 of
# experiment=cifar10_fair, and suit SGD on small networks.
METHODS: dict[str, tuple[list[str], Point]] = {
    "fednas": ([], RATES),
    "random": (["baseline=random"], RATES),
    "fedavg": (["baseline=fedavg"], RATES),
    "fedbn": (["baseline=fedavg", "keep_local=[norms]"], RATES),
    "fedadam": (["baseline=fedavg", "server=fedadam"], RATES | {"lr": 0.05, "server.lr": 0.01}),
    "ditto": (["baseline=ditto"], {"lr": 0.05, "baseline.pull": 1.0}),
    "perfedavg": (["baseline=perfedavg"], {"lr": 0.15, "baseline.inner_lr": 0.2}),
    "maml": (["baseline=maml"], {"lr": 0.05, "baseline.inner_lr": 0.2}),
    "local": (["baseline=local"], {"lr": 0.05}),
}
# These take FedNAS's settings.
VARIANTS = {"frozen": ["alpha_lr=0"], "simultaneous": ["search.simultaneous=true"]}


def neighbours(point: Point) -> Iterator[Point]:
    """Long steps first, so that shorter ones only refine a point that no long step improves."""
    for factor in (3, 1.7, 1.3, 1.15):
        for key, value in point.items():
            for moved in (value * factor, value / factor):
                yield point | {key: float(f"{moved:.2g}")}


def climb(start: Point, score: Callable[[Point], float], tries: int) -> None:
    """Scores that many points, each a step from the best before it."""
    tried, best, highest = [start], start, score(start)
    while len(tried) < tries:
        point = next(each for each in neighbours(best) if not any(_near(each, t) for t in tried))
        tried.append(point)
        if (scored := score(point)) > highest:
            best, highest = point, scored


def _near(point: Point, other: Point) -> bool:
    """Rounding keeps a step back from landing exactly where it came from."""
    return all(math.isclose(point[key], other[key], rel_tol=0.06) for key in point)


def validation(trial: Trial) -> float:
    score = None if trial.failed else trial.results[f"val_{trial.measure}"]
    return -math.inf if score is None else score


def compare(out: Path, settings: Sequence[str], without: Sequence[str], tries: int = TRIES) -> None:
    def run(name: str, method: Sequence[str], point: Point, seed: int = SEEDS[0]) -> Trial:
        varied = [f"{key}={value}" for key, value in (point | {"seed": seed}).items()]
        folder = out / name / ",".join(varied)
        return Trial.of(fednas.run(*settings, *method, *varied, out=str(folder), report=False))

    def repeated(name: str, method: Sequence[str], point: Point) -> list[Trial]:
        return [run(name, method, point, seed) for seed in SEEDS]

    def tuned(name: str) -> Point:
        method, start = METHODS[name]
        climb(start, lambda point: validation(run(name, method, point)), tries)
        # The report makes the choice, so that a tie goes the same way here and there.
        (table,) = comparison.compare(find_runs([out / name]).runs)
        return {key: table.methods[0].typical.settings[key] for key in start}

    chosen, trials = {}, {}
    for name in (each for each in METHODS if each not in without):
        chosen[name] = tuned(name)
        trials[name] = repeated(name, METHODS[name][0], chosen[name])
    for name in (each for each in VARIANTS if each not in without):
        repeated(name, VARIANTS[name], chosen["fednas"])

    seconds = {name: fmean(t.results["seconds"] for t in trials[name]) for name in trials}
    rivals = [name for name in trials if name != "fednas"]
    rival = max(rivals, key=lambda name: fmean(map(validation, trials[name])))
    if (times := int(seconds["fednas"] / seconds[rival])) > 1:
        rounds = times * trials[rival][0].settings["rounds"]
        repeated(f"{rival}-{rounds}", [*METHODS[rival][0], f"rounds={rounds}"], chosen[rival])


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments.compare", description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the runs and their report")
    parser.add_argument("settings", nargs="+", metavar="key=value", help="given to every run")
    optional = [name for name in (*METHODS, *VARIANTS) if name not in ("fednas", "fedavg")]
    parser.add_argument("--without", nargs="+", default=[], choices=optional, help="methods")
    given = parser.parse_args(arguments)
    try:
        compare(given.out, given.settings, given.without)
    except fednas.FedNASError as error:
        parser.exit(2, f"{error}\n")
    return command(["report", str(given.out)])


if __name__ == "__main__":
    raise SystemExit(main())
