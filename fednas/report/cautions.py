"""What a reader should know before quoting a comparison."""

from collections.abc import Iterable, Iterator

from fednas.report.comparison import Comparison
from fednas.report.method import Method
from fednas.report.trial import Trial
from fednas.store import stored


def cautions(comparison: Comparison) -> list[str]:
    found = [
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


def _of_tuning(method: Method) -> Iterator[str]:
    if not method.scored:
        return
    for key, best, line in method.sweeps():
        if best in (min(line), max(line)):
            further = "smaller" if best == min(line) else "larger"
            yield f"the best {key}, {best:g}, is at the edge of the grid. Try a {further} one."
    for rates in sorted(method.grid.keys() - set(method.contenders)):
        yield (
            f"{_rates(method, rates)} took no part in the choice, as it was not run on "
            f"seed {method.tuning_seeds[0]} like the others."
        )
    if len(method.contenders) > 1 and method.mean("epsilon") is not None:
        yield "ε is that of one run. It does not cover choosing the lr on clients' scores."


def _of_runs(method: Method) -> Iterator[str]:
    for rates, by_seed in sorted(method.grid.items()):
        if diverged := [trial for _, trial in sorted(by_seed.items()) if trial.diverged]:
            where = ", ".join(f"seed {t.seed} ({t.run.folder.name})" for t in diverged)
            flatters = rates == method.chosen and method.scored
            effect = " The row leaves that out, which flatters it." if flatters else ""
            yield f"{_rates(method, rates)} diverged on {where}.{effect}"
    for repeat, counted in method.repeats:
        yield (
            f"{repeat.run.folder} repeats {counted.run.folder} "
            f"({_rates(method, repeat.rates)}, seed {repeat.seed}), and is not counted."
        )
    for trial in method.scored:
        for warning in trial.results.get("warnings", ()):
            yield f"on seed {trial.seed}: {warning}"
        if count := trial.results.get("updates_left_out"):
            yield f"on seed {trial.seed}, non-finite updates were left out: {count}."
        if not trial.metrics:
            yield _lost(trial, stored.METRICS)


def _rates(method: Method, rates: Iterable[float]) -> str:
    pairs = zip(method.first.rate_keys, rates, strict=True)
    return " with ".join(f"{key}={rate:g}" for key, rate in pairs)


def _lost(trial: Trial, name: str) -> str:
    return f"{trial.run.folder / name} is missing or damaged, so the figures do without it."
