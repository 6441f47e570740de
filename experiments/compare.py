"""Compares the personalized methods on equal terms. The same command continues it.

Every method tries the same number of settings on seed 0, and repeats the one that validation chose
on two more seeds. If FedNAS is among them, the baseline that validation ranks first is also given
its time.
"""

import argparse
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean

import fednas
from fednas.cli import main as command
from fednas.report import comparison
from fednas.report.costs import time_measure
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
    "fedbn": (["baseline=fedbn"], RATES),
    "fedadam": (["baseline=fedavg", "server=fedadam"], RATES | {"lr": 0.05, "server.lr": 0.01}),
    "ditto": (["baseline=ditto"], {"lr": 0.05, "baseline.pull": 1.0}),
    "perfedavg": (["baseline=perfedavg"], {"lr": 0.15, "baseline.inner_lr": 0.2}),
    "maml": (["baseline=maml"], {"lr": 0.05, "baseline.inner_lr": 0.2}),
    "local": (["baseline=local"], {"lr": 0.05}),
    "fedprox": (["baseline=fedprox"], RATES | {"proximal": 0.01}),
    "fedper": (["baseline=fedper"], RATES),
    "fedrep": (["baseline=fedrep", "baseline.head_epochs=3"], RATES),  # half the time of 10
    "fedbabu": (["baseline=fedbabu"], RATES),
    "fedrod": (["baseline=fedrod"], {"lr": 0.05}),
    "fedproto": (["baseline=fedproto"], {"lr": 0.05, "baseline.pull": 1.0}),
    "fedala": (["baseline=fedala"], {"lr": 0.05, "baseline.mix_lr": 1.0}),
    "feddbe": (["baseline=feddbe"], {"lr": 0.05, "baseline.pull": 50.0}),
}
# These take FedNAS's settings.
VARIANTS = {"frozen": ["alpha_lr=0"], "simultaneous": ["search.simultaneous=true"]}
DEFAULT_METHODS = (
    *("fednas", "random", "fedavg", "fedbn", "fedadam", "ditto", "perfedavg", "maml", "local"),
    *VARIANTS,
)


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


def compare(
    out: Path,
    settings: Sequence[str],
    names: Sequence[str],
    tries: int = TRIES,
    starts: Mapping[str, float] | None = None,
) -> None:
    """Tune and repeat each method, in a folder of its own under `out`.

    Args:
        settings: Overrides that every run gets.
        names: Of `METHODS` and `VARIANTS`.
        tries: The settings that each method tries.
        starts: Where tuning starts, by key, for every method that tunes that key.
    """

    def run(name: str, method: Sequence[str], point: Point, seed: int = SEEDS[0]) -> Trial:
        varied = [f"{key}={value}" for key, value in (point | {"seed": seed}).items()]
        folder = out / name / ",".join(varied)
        return Trial.of(fednas.run(*settings, *method, *varied, out=str(folder), report=False))

    def repeated(name: str, method: Sequence[str], point: Point) -> list[Trial]:
        return [run(name, method, point, seed) for seed in SEEDS]

    def tuned(name: str) -> Point:
        method, start = METHODS[name]
        start = {key: (starts or {}).get(key, value) for key, value in start.items()}
        climb(start, lambda point: validation(run(name, method, point)), tries)
        # The report makes the choice, so that a tie goes the same way here and there.
        (table,) = comparison.compare(find_runs([out / name]).runs)
        return {key: table.methods[0].typical.settings[key] for key in start}

    chosen, trials = {}, {}
    for name in (each for each in names if each in METHODS):
        chosen[name] = tuned(name)
        trials[name] = repeated(name, METHODS[name][0], chosen[name])
    for name in (each for each in names if each in VARIANTS):
        repeated(name, VARIANTS[name], chosen["fednas"])

    rivals = [name for name in trials if name != "fednas"]
    if "fednas" not in trials or not rivals:
        return
    rival = max(rivals, key=lambda name: fmean(map(validation, trials[name])))
    measure = time_measure([*trials["fednas"], *trials[rival]])
    ours, theirs = (fmean(t.results[measure] for t in trials[name]) for name in ("fednas", rival))
    if (times := int(ours / theirs)) > 1:
        rounds = times * trials[rival][0].settings["rounds"]
        repeated(f"{rival}-{rounds}", [*METHODS[rival][0], f"rounds={rounds}"], chosen[rival])


def tuned_value(argument: str) -> tuple[str, float]:
    key, _, value = argument.partition("=")
    if not any(key in start for _, start in METHODS.values()):
        raise argparse.ArgumentTypeError(f"no method tunes {key!r}")
    return key, float(value)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments.compare", description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the runs and their report")
    parser.add_argument("settings", nargs="+", metavar="key=value", help="given to every run")
    known = [*METHODS, *VARIANTS]
    parser.add_argument("--methods", nargs="+", default=DEFAULT_METHODS, choices=known)
    parser.add_argument("--without", nargs="+", default=[], choices=known, help="some of those")
    parser.add_argument("--tries", type=int, default=TRIES, help="settings for each method")
    parser.add_argument(
        "--start",
        nargs="+",
        default=[],
        type=tuned_value,
        metavar="key=number",
        help="where tuning starts, for every method that tunes that key",
    )
    options = parser.parse_args(arguments)
    names = [name for name in options.methods if name not in options.without]
    if "fednas" not in names and VARIANTS.keys() & names:
        parser.error(f"{' and '.join(VARIANTS)} take the settings of fednas. Add that method.")
    try:
        compare(options.out, options.settings, names, options.tries, dict(options.start))
    except fednas.FedNASError as error:
        parser.exit(2, f"{error}\n")
    return command(["report", str(options.out)])


if __name__ == "__main__":
    raise SystemExit(main())
