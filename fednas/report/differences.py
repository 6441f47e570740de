"""The table of differences: each method's test score minus the reference method's, with a verdict.

A comparison is the methods that share a table, one of which is the reference. Two methods are
compared only on the seeds and clients that both have.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from fednas.report.cell_text import integer, points
from fednas.report.comparison import Comparison
from fednas.report.intervals import SeedDifference, half_width, seed_difference
from fednas.report.method_runs import MethodRuns
from fednas.report.table_formats import Column, ReportTable

ERROR_RATE = 0.05  # how often an interval may miss the true difference
NOISE = "within the noise"


def table(comparison: Comparison) -> ReportTable:
    """Make the table, with a row for each scored method other than the reference."""
    others = [method for method in comparison.scored if method is not comparison.reference]
    records = [_difference_record(method, comparison, len(others)) for method in others]
    columns = [
        Column("method", "Method"),
        Column("verdict", "Verdict"),
        Column("difference", "Difference", points),
        Column("low", f"{1 - ERROR_RATE:.0%} from", points),
        Column("high", "to", points),
        Column("seeds_higher", "Seeds higher", integer),
        Column("seeds", "of", integer),
    ]
    reference = comparison.reference.label
    legend = (
        f"Each method's {comparison.score_name.lower()} minus that of {reference}, in percentage "
        "points. The interval shows how far the difference could move with other seeds, sites and "
        f'test images. If it includes 0, the verdict is "{NOISE}": these runs do not show which '
        "method is better. The more methods there are, the clearer a lead must be for a verdict."
    )
    return ReportTable("differences", f"Differences from {reference}", records, columns, legend)


def _difference_record(
    method: MethodRuns, comparison: Comparison, row_count: int
) -> dict[str, Any]:
    """Make a method's row: its mean difference from the reference, the interval and the verdict.

    Args:
        row_count: How many methods are compared with the reference. More make a verdict stricter.
    """
    reference = comparison.reference
    seeds = _differences_by_seed(method, reference, comparison.measure)
    mean = fmean(seed.difference for seed in seeds) if seeds else None
    low = high = None
    if mean is None:
        verdict = "no client was tested in both"
    elif len(seeds) == 1:
        verdict = "one seed cannot tell"
    elif math.isnan(margin := half_width(seeds, ERROR_RATE)):
        verdict = "the test images were not counted"
    else:
        low, high = mean - margin, mean + margin
        verdict = _verdict(method, reference, seeds, row_count)
    return {
        "method": method.label,
        "verdict": verdict,
        "difference": mean,
        "low": low,
        "high": high,
        "seeds_higher": sum(seed.difference > 0 for seed in seeds),
        "seeds": len(seeds),
        "measure": comparison.measure,
    }


def _differences_by_seed(
    method: MethodRuns, reference: MethodRuns, measure: str
) -> list[SeedDifference]:
    """Subtract the reference's test score from the method's, on each seed that both have.

    Args:
        measure: "accuracy" or "balanced_accuracy".
    """
    differences = [
        seed_difference(method.by_seed[seed], reference.by_seed[seed], measure)
        for seed in sorted(method.by_seed.keys() & reference.by_seed.keys())
    ]
    return [difference for difference in differences if difference is not None]


def _verdict(
    method: MethodRuns, reference: MethodRuns, seeds: Sequence[SeedDifference], row_count: int
) -> str:
    """Say whether the method scores "higher" or "lower" than the reference, or why that is open.

    Args:
        seeds: The method's score minus the reference's, on at least two seeds.
        row_count: How many methods are compared with the reference.
    """
    mean = fmean(seed.difference for seed in seeds)
    if abs(mean) <= half_width(seeds, ERROR_RATE):
        return NOISE
    if abs(mean) <= half_width(seeds, ERROR_RATE / row_count):  # Bonferroni's correction
        return f"may be chance among {row_count} rows"
    winner, loser = (method, reference) if mean > 0 else (reference, method)
    if len(loser.contenders) < len(winner.contenders):  # the loser tried fewer settings
        return "unequal tuning cannot tell"
    return "higher" if mean > 0 else "lower"
