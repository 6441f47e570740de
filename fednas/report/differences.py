"""Each row's score less the reference row's, on the same seeds and the same clients."""

import math
from statistics import fmean
from typing import Any

from fednas.report.cell_text import points, whole
from fednas.report.comparison import Comparison
from fednas.report.intervals import margin, paired
from fednas.report.method import Method
from fednas.report.table_formats import Column, Table

RISK = 0.05
NOISE = "within the noise"


def table(comparison: Comparison) -> Table:
    others = [each for each in comparison.scored if each is not comparison.reference]
    records = [_record(each, comparison, len(others)) for each in others]
    columns = [
        Column("method", "Method"),
        Column("verdict", "Verdict"),
        Column("difference", "Difference", points),
        Column("low", f"{1 - RISK:.0%} from", points),
        Column("high", "to", points),
        Column("seeds_higher", "Seeds higher", whole),
        Column("seeds", "of", whole),
    ]
    legend = (
        f"{comparison.score_name} less that row's, in points. An interval allows for other seeds, "
        f"other sites and other test images. One that includes 0 is {NOISE}: these runs do not "
        "show which row is better. A verdict also allows for the number of rows."
    )
    title = f"Differences from {comparison.reference.label}"
    return Table("differences", title, records, columns, legend)


def _record(method: Method, comparison: Comparison, rows: int) -> dict[str, Any]:
    reference, measure = comparison.reference, comparison.measure
    shared = sorted(method.by_seed.keys() & reference.by_seed.keys())
    pairs = (paired(method.by_seed[seed], reference.by_seed[seed], measure) for seed in shared)
    seeds = list(filter(None, pairs))
    mean = fmean(seed.difference for seed in seeds) if seeds else 0
    winner, loser = (method, reference) if mean > 0 else (reference, method)
    low = high = None
    if len(seeds) < 2:
        verdict = "one seed cannot tell" if seeds else "no client was tested in both"
    elif math.isnan(half := margin(seeds, RISK)):
        verdict = "the test images were not counted"
    else:
        low, high = mean - half, mean + half
        if abs(mean) <= half:
            verdict = NOISE
        elif abs(mean) <= margin(seeds, RISK / rows):  # Bonferroni's correction
            verdict = f"may be chance among {rows} rows"
        elif len(loser.contenders) < len(winner.contenders):
            verdict = "unequal tuning cannot tell"
        else:
            verdict = "higher" if mean > 0 else "lower"
    return {
        "method": method.label,
        "verdict": verdict,
        "difference": mean if seeds else None,
        "low": low,
        "high": high,
        "seeds_higher": sum(seed.difference > 0 for seed in seeds),
        "seeds": len(seeds),
        "measure": measure,
    }
