"""Scores that lack some sites. They never pass for all sites', and never win a choice by that."""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

Scores = Mapping[str, Any]  # of one round

UNSCORED = "unscored"  # the ids of the sites that gave no answer that could be used
PARTIAL = "partial_scores"  # the pooled figures that lack those sites
# These two are for checkpoints only.
VALIDATION = "validation_by_site"  # by id: its figures, and its `weight` in the pooled ones
ANSWERS = "answers"  # so far, to which a late site's can be added

PARTIAL_PREFIX = "partial_"  # of such figures' columns in metrics.csv
ALWAYS_PRESENT = ("val_accuracy", "test_accuracy")


def with_gaps_marked(scores: Scores, unscored: Sequence[str], partial: Collection[str]) -> Scores:
    """Name the sites that are missing, and move the `partial` figures out of their usual places."""
    if not unscored:
        return scores
    whole = {name: scores[name] for name in scores if name not in partial}
    moved = {name: scores[name] for name in scores if name in partial}
    return dict.fromkeys(ALWAYS_PRESENT) | whole | {UNSCORED: list(unscored), PARTIAL: moved}


def published(scores: Scores) -> dict[str, Any]:
    """Give the fields that go into results.json."""
    return {name: scores[name] for name in scores if name not in (VALIDATION, ANSWERS)}


def columns(scores: Scores, names: Sequence[str]) -> dict[str, Any]:
    """Give those scores as columns of metrics.csv."""
    row: dict[str, Any] = {}
    for prefix, figures in (("", scores), (PARTIAL_PREFIX, scores.get(PARTIAL, {}))):
        row |= {prefix + name: figures[name] for name in names if figures.get(name) is not None}
    return row


def comparable_series(rows: Sequence[Mapping[str, Any]], name: str) -> list[float]:
    """List a score over the rounds that had the same sites as the last one."""
    if rows and PARTIAL_PREFIX + name in rows[-1]:
        name = PARTIAL_PREFIX + name
        rows = [row for row in rows if set(row.get(UNSCORED, ())) == set(rows[-1][UNSCORED])]
    return [row[name] for row in rows if name in row]


def is_preferred(scores: Scores, best: Scores, measure: str) -> bool:
    """Tell whether a round takes the place of the best earlier one.

    Without that measure, as under select=last or when all sites withhold it, the later wins.
    """
    lacks_a_site = any(measure in either.get(PARTIAL, ()) for either in (scores, best))
    if lacks_a_site:
        return _is_better_at_shared_sites(scores, best, measure)
    if scores.get(measure) is None:
        return best.get(measure) is None
    return best.get(measure) is None or scores[measure] > best[measure]


def _is_better_at_shared_sites(scores: Scores, best: Scores, measure: str) -> bool:
    """A pooled score rises when a weak site is away, so only the sites in both rounds count."""
    later, earlier = scores.get(VALIDATION, {}), best.get(VALIDATION, {})
    shared = [site for site in later if site in earlier]
    if not shared:
        return len(later) >= len(earlier)
    weights = [later[site]["weight"] for site in shared]
    later_mean = fmean([later[site][measure] for site in shared], weights)
    return later_mean > fmean([earlier[site][measure] for site in shared], weights)
