"""Tunes and compares the personalized methods with equal effort. Run it again to resume it.

Every method tries the same number of hyperparameter settings on seed 0, and repeats the one with
the best validation score on two more seeds. If FedNAS is among the methods, the best baseline also
runs with as many more rounds as fit into FedNAS's time.
"""

import argparse
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean

import fednas
from fednas.cli import main as fednas_command
from fednas.report import comparison
from fednas.report.costs import choose_time_key
from fednas.report.discovery import find_runs
from fednas.report.trial import Trial

Point = dict[str, float]  # one setting of the hyperparameters, such as {"lr": 0.1}

TRIES = 7  # the start, and a step each way in up to three keys
SEEDS = (0, 1, 2)
RATES = {"lr": 0.15, "adapt_lr": 0.05}
# For each method, the overrides that select it and the point where its tuning starts. The starts
# come from trials on seed 0 of experiment=cifar10_fair, and suit SGD on small networks.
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
# Variants of FedNAS. They are not tuned, and take the point that FedNAS's tuning chose.
VARIANTS = {"frozen": ["alpha_lr=0"], "simultaneous": ["search.simultaneous=true"]}
DEFAULT_METHODS = (
    *("fednas", "random", "fedavg", "fedbn", "fedadam", "ditto", "perfedavg", "maml", "local"),
    *VARIANTS,
)


def neighbours(point: Point) -> Iterator[Point]:
    """Yield the points that differ from `point` by a factor in one hyperparameter.

    Large factors come first, so that small ones only refine a point that no large one improves.
    """
    for factor in (3, 1.7, 1.3, 1.15):
        for key, value in point.items():
            for moved in (value * factor, value / factor):
                yield point | {key: float(f"{moved:.2g}")}


def climb(start: Point, score: Callable[[Point], float], tries: int) -> None:
    """Tune by hill climbing: after `start`, always score a new neighbour of the best point so far.

    Args:
        score: Runs one point and returns its score, where higher is better. It keeps the results.
        tries: How many points to score, `start` included.
    """
    tried = [start]
    best, best_score = start, score(start)
    while len(tried) < tries:
        point = next(point for point in neighbours(best) if not _was_tried(point, tried))
        tried.append(point)
        point_score = score(point)
        if point_score > best_score:
            best, best_score = point, point_score


def _was_tried(point: Point, tried: Sequence[Point]) -> bool:
    """Tell whether one of the `tried` points equals this one, apart from rounding."""
    return any(
        all(math.isclose(point[key], other[key], rel_tol=0.06) for key in point) for other in tried
    )


def validation_score(trial: Trial) -> float:
    """Return a finished run's validation score, or −∞ if the run failed or has none."""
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
        settings: The `key=value` overrides that every run gets.
        names: The methods to compare, as keys of `METHODS` and `VARIANTS`.
        tries: How many points each method tries.
        starts: Where tuning starts, by key, for every method that tunes that key.
    """

    def run(name: str, method: Sequence[str], point: Point, seed: int = SEEDS[0]) -> Trial:
        """Run, or reopen, one point of the method `name`, whose overrides are `method`."""
        varied = [f"{key}={value}" for key, value in (point | {"seed": seed}).items()]
        folder = out / name / ",".join(varied)
        return Trial.of(fednas.run(*settings, *method, *varied, out=str(folder), report=False))

    def run_all_seeds(name: str, method: Sequence[str], point: Point) -> list[Trial]:
        """Run one point of the method `name`, whose overrides are `method`, on every seed."""
        return [run(name, method, point, seed) for seed in SEEDS]

    def tune(name: str) -> Point:
        """Tune the method `name` on the first seed, and return its best point by validation."""
        method, start = METHODS[name]
        start = {key: (starts or {}).get(key, value) for key, value in start.items()}
        climb(start, lambda point: validation_score(run(name, method, point)), tries)
        # The report makes the choice, so that a tie goes the same way here and there.
        (table,) = comparison.compare(find_runs([out / name]).runs)
        return {key: table.methods[0].typical.settings[key] for key in start}

    chosen: dict[str, Point] = {}
    trials: dict[str, list[Trial]] = {}
    for name in names:
        if name in METHODS:
            chosen[name] = tune(name)
            trials[name] = run_all_seeds(name, METHODS[name][0], chosen[name])
    for name in names:
        if name in VARIANTS:
            run_all_seeds(name, VARIANTS[name], chosen["fednas"])

    rivals = [name for name in trials if name != "fednas"]
    if "fednas" not in trials or not rivals:
        return
    rival = max(rivals, key=lambda name: fmean(map(validation_score, trials[name])))
    measure = choose_time_key([*trials["fednas"], *trials[rival]])
    fednas_time = fmean(trial.results[measure] for trial in trials["fednas"])
    rival_time = fmean(trial.results[measure] for trial in trials[rival])
    factor = int(fednas_time / rival_time)
    if factor > 1:
        rounds = factor * trials[rival][0].settings["rounds"]
        run_all_seeds(f"{rival}-{rounds}", [*METHODS[rival][0], f"rounds={rounds}"], chosen[rival])


def parse_start(argument: str) -> tuple[str, float]:
    """Parse one `key=number` of the option --start, and refuse a key that no method tunes."""
    key, _, value = argument.partition("=")
    if not any(key in start for _, start in METHODS.values()):
        raise argparse.ArgumentTypeError(f"no method tunes {key!r}")
    return key, float(value)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the comparison that the arguments describe, write its report, and return an exit code."""
    parser = argparse.ArgumentParser(prog="python -m experiments.compare", description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the runs and their report")
    parser.add_argument("settings", nargs="+", metavar="key=value", help="given to every run")
    known = [*METHODS, *VARIANTS]
    parser.add_argument("--methods", nargs="+", default=DEFAULT_METHODS, choices=known)
    parser.add_argument("--without", nargs="+", default=[], choices=known, help="methods to skip")
    parser.add_argument("--tries", type=int, default=TRIES, help="settings that each one tries")
    parser.add_argument(
        "--start",
        nargs="+",
        default=[],
        type=parse_start,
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
    return fednas_command(["report", str(options.out)])


if __name__ == "__main__":
    raise SystemExit(main())
