"""What a reader should know before quoting a comparison."""

from collections.abc import Iterator

from fednas.report.comparison import Comparison
from fednas.report.method import Method, Rates, point_of
from fednas.report.trial import Trial
from fednas.store import doubts, stored

MUCH_LONGER = 3


def cautions(comparison: Comparison) -> list[str]:
    found = list(_of_fairness(comparison))
    found += [
        f"{method.label}: {caution}"
        for method in comparison.methods
        for caution in (*_of_tuning(method), *_of_runs(method))
    ]
    seeds = {trial.seed for method in comparison.scored for trial in method.scored}
    for method in comparison.scored:
        if lacking := sorted(seeds - {trial.seed for trial in method.scored}):
            found.append(
                f"{method.label}: its mean lacks seed {', '.join(map(str, lacking))}, which other "
                "rows have. Each seed has its own splits."
            )
    if (example := comparison.example).partition is None:
        found.append(_lost(example, stored.PARTITION))
    return found


def _of_fairness(comparison: Comparison) -> Iterator[str]:
    scored, reference = comparison.scored, comparison.reference
    if reference is None or len(scored) < 2:
        return
    if less_tuned := [each for each in scored if len(each.contenders) < len(reference.contenders)]:
        names = "; ".join(f"{each.label} ({len(each.contenders)})" for each in less_tuned)
        yield (
            f"{reference.label} chose among {len(reference.contenders)} settings, and these among "
            f"fewer: {names}. Tune them as much."
        )
    seconds = reference.mean("seconds") or 0
    if quick := [each for each in scored if MUCH_LONGER * (each.mean("seconds") or 0) < seconds]:
        yield (
            f"{reference.label} had over {MUCH_LONGER} times as long as these, which might do "
            f"better with more rounds: {'; '.join(each.label for each in quick)}."
        )


def _of_tuning(method: Method) -> Iterator[str]:
    if not method.scored:
        return
    for key, best, line in method.sweeps():
        if any(isinstance(value, str) for value in line) or not best:
            continue
        if best in (min(line), max(line)):
            further = "smaller" if best == min(line) else "larger"
            yield f"the best {key}, {best:g}, is at the edge of the grid. Try a {further} one."
    for rates in (each for each in method.tried if each not in method.contenders):
        yield (
            f"{_rates(method, rates)} took no part in the choice, as it was not run on "
            f"seed {method.tuning_seeds[0]} like the others."
        )
    if len(method.contenders) > 1 and method.mean("epsilon") is not None:
        yield "ε is that of one run. It does not cover choosing its settings on clients' scores."


def _of_runs(method: Method) -> Iterator[str]:
    for rates in method.tried:
        if diverged := [trial for _, trial in sorted(method.grid[rates].items()) if trial.diverged]:
            where = ", ".join(f"seed {t.seed} ({t.run.folder.name})" for t in diverged)
            flatters = rates == method.chosen and method.scored
            effect = " The row leaves that out, which flatters it." if flatters else ""
            yield f"{_rates(method, rates)} diverged on {where}.{effect}"
    for repeat, counted in method.repeats:
        yield (
            f"{repeat.run.folder} repeats {counted.run.folder} "
            f"({_rates(method, point_of(repeat, method.varied))}, seed {repeat.seed}), "
            "and is not counted."
        )
    yield from _warnings(method)
    for trial in method.scored:
        if not trial.metrics:
            yield _lost(trial, stored.METRICS)


def _warnings(method: Method) -> Iterator[str]:
    """Of every run, since a setting that lost may have lost to a fault."""
    places: dict[str, list[str]] = {}
    for trial in (*method.scored, *(each for each in method.trials if each not in method.scored)):
        place = f"seed {trial.seed}"
        if trial not in method.scored:
            place += f" at {_rates(method, point_of(trial, method.varied))}"
        # A run of the first release did not store its doubts.
        warnings = [*trial.results.get("warnings", ()), *doubts.of_run(trial.results)]
        if (count := trial.results.get("updates_left_out")) and not trial.diverged:
            warnings.append(f"Non-finite updates were left out: {count}.")
        for warning in dict.fromkeys(warnings):
            places.setdefault(warning, []).append(place)
    return (f"on {', '.join(where)}: {warning}" for warning, where in places.items())


def _rates(method: Method, rates: Rates) -> str:
    return " with ".join(method.assignments(rates))


def _lost(trial: Trial, name: str) -> str:
    return f"{trial.run.folder / name} is missing or damaged, so the figures do without it."
