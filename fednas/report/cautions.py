"""What the runs warned of, what a comparison left out, and which runs are still to do."""

from collections.abc import Iterator

from fednas.report.comparison import Comparison
from fednas.report.method import Method


def cautions(comparison: Comparison) -> list[str]:
    found = [
        f"{method.label}: {caution}"
        for method in comparison.methods
        for caution in (*_of_tuning(method), *_of_runs(method))
    ]
    seeds = {seed for method in comparison.scored for seed in method.by_seed}
    for method in comparison.scored:
        if lacking := ", ".join(map(str, sorted(seeds - method.by_seed.keys()))):
            found.append(f"{method.label} lacks seed {lacking}, so no row's mean counts that.")
    shown = [(trial, "metrics") for method in comparison.scored for trial in method.scored]
    return found + [
        f"{trial.run.folder / part}.csv is missing or damaged, so the figures do without it."
        for trial, part in (*shown, (comparison.example, "partition"))
        if trial.optional(part) is None
    ]


def _of_tuning(method: Method) -> Iterator[str]:
    for at, (key, best) in enumerate(zip(method.keys, method.chosen, strict=True)):
        tried = {point[at] for point in method.contenders}
        is_grid = len(tried) > 1 and not any(isinstance(value, str) for value in tried)
        if method.scored and is_grid and best and best in (min(tried), max(tried)):
            further = "smaller" if best == min(tried) else "larger"
            yield f"the best {key}, {best:g}, is at the edge of the grid. Try a {further} one."
    for point, by_seed in method.grid.items():
        if point not in method.contenders:
            yield (
                f"{method.assignments(by_seed[min(by_seed)])} took no part in the choice, as it "
                f"was not run on seed {min(method.tuning_seeds)} like the others."
            )


def _of_runs(method: Method) -> Iterator[str]:
    for repeat, counted in method.repeats:
        yield f"{repeat.run.folder} repeats {counted.run.folder}, and is not counted."
    places: dict[str, list[str]] = {}
    for trial in method.trials:  # a setting that lost may have lost to a fault
        warnings = list(trial.results.get("warnings", ()))
        if trial.failed:
            effect = " The row therefore has no score." * (trial in method.failures)
            warnings.append(f"The run's status is {trial.results['status']}.{effect}")
        elif count := trial.results.get("updates_left_out"):
            warnings.append(f"Non-finite updates were left out: {count}.")
        at = f" at {method.assignments(trial)}" * (len(method.grid) > 1)
        for warning in dict.fromkeys(warnings):
            places.setdefault(warning, []).append(f"seed {trial.seed}{at}")
    yield from (f"on {'; '.join(where)}: {warning}" for warning, where in places.items())
