"""Each row's test accuracy less the reference row's, on the same seeds and the same clients."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from fednas.report.cell_text import NOTHING, points
from fednas.report.comparison import Comparison
from fednas.report.method import Method
from fednas.report.table_formats import Table
from fednas.report.trial import Trial

LEVEL = 0.95
NOISE = "within the noise"


class Difference(NamedTuple):
    method: Method
    mean: float
    margin: float | None  # half of the interval
    seeds: int
    wins: int  # the seeds on which it is higher

    @property
    def verdict(self) -> str:
        if self.margin is None:
            return "one seed cannot tell"
        if abs(self.mean) <= self.margin:
            return NOISE
        return ("higher" if self.mean > 0 else "lower") + ", on one seed" * (self.seeds == 1)


def differences(comparison: Comparison) -> Iterator[Difference]:
    if (reference := comparison.reference) is None:
        return
    theirs = {trial.seed: _scores(trial) for trial in reference.scored}
    for method in comparison.scored:
        pairs = ((_scores(t), theirs[t.seed]) for t in method.scored if t.seed in theirs)
        by_seed = [{c: own[c] - other[c] for c in own if c in other} for own, other in pairs]
        if method is not reference and (by_seed := list(filter(None, by_seed))):
            means = [fmean(seed.values()) for seed in by_seed]
            wins = sum(mean > 0 for mean in means)
            yield Difference(method, fmean(means), margin(by_seed), len(means), wins)


def margin(by_seed: Sequence[Mapping[str, float]]) -> float | None:
    """Half of a confidence interval for the mean of each seed's differences by client.

    The clients of one seed share its training, and one client's seeds may share its images, so
    neither are independent. Student's margins over the seeds' means and over the clients' means
    are added in squares. That counts the remaining noise twice, and errs on the wide side.
    """
    from scipy.special import stdtrit  # Student's quantiles; slow to import

    by_client = defaultdict(list)
    for seed in by_seed:
        for client, difference in seed.items():
            by_client[client].append(difference)
    samples = [fmean(seed.values()) for seed in by_seed], list(map(fmean, by_client.values()))
    margins = [
        stdtrit(len(means) - 1, (1 + LEVEL) / 2) * stdev(means) / math.sqrt(len(means))
        for means in samples
        if len(means) > 1
    ]
    return math.hypot(*margins) if margins else None


def _scores(trial: Trial) -> dict[str, float]:
    """By client. A global model has one score, on all test images."""
    if not trial.personalized:
        return {"": trial.results["test_accuracy"]}
    clients = trial.results["clients"]
    return {each["id"]: each["test_accuracy"] for each in clients if not each.get("unseen")}


def tables(comparison: Comparison) -> Iterator[Table]:
    rows, records = [], []
    for each in differences(comparison):
        ends = [] if each.margin is None else [each.mean - each.margin, each.mean + each.margin]
        interval = " to ".join(map(points, ends)) or NOTHING
        wins = f"{each.wins} of {each.seeds}"
        rows.append([each.method.label, each.verdict, points(each.mean), interval, wins])
        records.append(
            {"method": each.method.label, "verdict": each.verdict, "difference": each.mean}
            | dict(zip(("low", "high"), ends or (None, None), strict=True))
            | {"seeds_higher": each.wins, "seeds": each.seeds}
        )
    if rows and comparison.reference:
        over = "seeds and clients" if comparison.first.personalized else "seeds"
        yield Table(
            "differences",
            f"Differences from {comparison.reference.label}",
            ["Method", "Verdict", "Difference", f"{LEVEL:.0%} interval", "Seeds higher"],
            rows,
            records,
            words=2,
            legend=f"Test accuracy less that row's, in points, paired over {over}. A difference "
            f"whose interval includes 0 is {NOISE}: these runs do not show which is better. "
            "The intervals make no allowance for the number of rows.",
        )
