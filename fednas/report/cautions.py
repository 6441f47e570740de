"""The warnings under a comparison's tables: what the runs warned of, and what was not counted.

A comparison is the methods that share a table, and a trial is one stored run of a method. A grid
point is one combination of a method's tuned hyperparameters.
"""

from collections.abc import Iterator

from fednas.report.comparison import Comparison
from fednas.report.method_runs import MethodRuns
from fednas.report.trial import Trial


def cautions(comparison: Comparison) -> list[str]:
    """List what a reader should know before quoting a comparison's scores, a sentence each."""
    sentences = []
    for method in comparison.methods:
        for caution in (*_about_tuning(method), *_about_runs(method)):
            sentences.append(f"{method.label}: {caution}")
    return [*sentences, *_about_missing_seeds(comparison), *_about_lost_files(comparison)]


def _about_tuning(method: MethodRuns) -> Iterator[str]:
    """Warn of a best value at the edge of the grid, and of grid points that could not compete."""
    for index, (key, best) in enumerate(zip(method.tuned_keys, method.chosen, strict=True)):
        tried = {point[index] for point in method.contenders}
        is_numeric_grid = len(tried) > 1 and not any(isinstance(value, str) for value in tried)
        # Nothing smaller than 0 could be tried.
        if method.scored and is_numeric_grid and best != 0 and best in (min(tried), max(tried)):
            direction = "smaller" if best == min(tried) else "larger"
            yield f"the best {key}, {best:g}, is at the edge of the grid. Try a {direction} one."
    for point, by_seed in method.grid.items():
        if point not in method.contenders:
            yield (
                f"{method.describe_settings(by_seed[min(by_seed)])} took no part in the choice of "
                f"settings, as it was not run on seed {min(method.tuning_seeds)} like the others."
            )


def _about_runs(method: MethodRuns) -> Iterator[str]:
    """Warn of duplicate runs, and repeat each warning of the method's runs once, with its seeds."""
    for repeat, counted in method.repeats:
        yield f"{repeat.run.folder} repeats {counted.run.folder}, and is not counted."
    runs_by_warning: dict[str, list[str]] = {}
    for trial in method.trials:  # also at settings that lost, since a problem may be why they did
        run_name = f"seed {trial.seed}"
        if len(method.grid) > 1:
            run_name += f" at {method.describe_settings(trial)}"
        for warning in dict.fromkeys(_warnings_of(trial, method)):
            runs_by_warning.setdefault(warning, []).append(run_name)
    for warning, run_names in runs_by_warning.items():
        yield f"on {'; '.join(run_names)}: {warning}"


def _warnings_of(trial: Trial, method: MethodRuns) -> Iterator[str]:
    """Yield the stored warnings of one of the method's trials, and one if its training failed."""
    yield from trial.results.get("warnings", ())
    if trial.failed:
        effect = " The row therefore has no score." if trial in method.failures else ""
        yield f"The run's status is {trial.results['status']}.{effect}"
    elif count := trial.results.get("updates_left_out"):
        yield f"Non-finite updates were left out: {count}."


def _about_missing_seeds(comparison: Comparison) -> Iterator[str]:
    """Warn of each method that was not run on a seed that another method has."""
    all_seeds = {seed for method in comparison.scored for seed in method.by_seed}
    for method in comparison.scored:
        if missing := ", ".join(map(str, sorted(all_seeds - method.by_seed.keys()))):
            yield f"{method.label} lacks seed {missing}, so every row's mean leaves that out."


def _about_lost_files(comparison: Comparison) -> Iterator[str]:
    """Warn of each CSV file that the figures need and cannot read."""
    lost = []
    for method in comparison.scored:
        for trial in method.scored:
            if trial.read_optional("metrics") is None:
                lost.append(trial.run.folder / "metrics.csv")
    if comparison.example.read_optional("partition") is None:
        lost.append(comparison.example.run.folder / "partition.csv")
    for path in lost:
        yield f"{path} is missing or damaged, so the figures do without it."
