"""Handles rounds in which some sites could not be scored.

A round's `Scores` map names such as "val_accuracy" to figures pooled over sites. A figure that
lacks a site is "partial". It is stored apart, so that it is never mistaken for a figure over all
sites, and a round is never selected just because a weak site was away.
"""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

Scores = Mapping[str, Any]

# Keys of `Scores`.
UNSCORED = "unscored"  # the ids of the sites that gave no usable answer
PARTIAL = "partial_scores"  # the pooled figures that lack those sites
# These two are stored in checkpoints only.
VALIDATION = "validation_by_site"  # by id: a site's figures, and its `weight` in the pooled ones
ANSWERS = "answers"  # the sites' answers so far, to which a late site's can be added

PARTIAL_PREFIX = "partial_"  # starts the name of a partial figure's column in metrics.csv
ALWAYS_PRESENT = ("val_accuracy", "test_accuracy")  # None, rather than missing, when partial


def with_gaps_marked(scores: Scores, unscored: Sequence[str], partial: Collection[str]) -> Scores:
    """Return the scores with the missing sites named, and partial figures moved under `PARTIAL`.

    Args:
        scores: The figures, pooled over the sites that answered.
        unscored: The ids of the sites that did not. Without any, nothing changes.
        partial: The names of the figures that those sites would have counted in.
    """
    if not unscored:
        return scores
    complete = {name: scores[name] for name in scores if name not in partial}
    moved = {name: scores[name] for name in scores if name in partial}
    return dict.fromkeys(ALWAYS_PRESENT) | complete | {UNSCORED: list(unscored), PARTIAL: moved}


def published(scores: Scores) -> dict[str, Any]:
    """Return the scores that go into results.json: all but those for checkpoints only."""
    return {name: scores[name] for name in scores if name not in (VALIDATION, ANSWERS)}


def columns(scores: Scores, names: Sequence[str]) -> dict[str, Any]:
    """Pick the figures called `names` as cells of metrics.csv. Partial ones get a prefix."""
    row: dict[str, Any] = {}
    for prefix, figures in (("", scores), (PARTIAL_PREFIX, scores.get(PARTIAL, {}))):
        row |= {prefix + name: figures[name] for name in names if figures.get(name) is not None}
    return row


def comparable_series(rows: Sequence[Mapping[str, Any]], name: str) -> list[float]:
    """List one score's values over the rounds that were scored at the same sites as the last.

    Args:
        rows: The rounds' rows of metrics.csv, oldest first.
        name: The score's column, such as "val_accuracy".
    """
    if rows and PARTIAL_PREFIX + name in rows[-1]:
        name = PARTIAL_PREFIX + name
        missing_sites = set(rows[-1][UNSCORED])
        rows = [row for row in rows if set(row.get(UNSCORED, ())) == missing_sites]
    return [row[name] for row in rows if name in row]


def is_preferred(scores: Scores, best: Scores, measure: str) -> bool:
    """Tell whether a new round should replace the best earlier one as the selected round.

    Args:
        scores: The new round's scores.
        best: The scores of the round that is selected so far.
        measure: The figure that decides, such as "val_accuracy". If neither round has it, as under
            select=last or when all sites withhold it, the new round wins.
    """
    lacks_a_site = measure in scores.get(PARTIAL, ()) or measure in best.get(PARTIAL, ())
    if lacks_a_site:
        return _is_better_at_shared_sites(scores, best, measure)
    if best.get(measure) is None:
        return True
    return scores.get(measure) is not None and scores[measure] > best[measure]


def _is_better_at_shared_sites(scores: Scores, best: Scores, measure: str) -> bool:
    """Tell whether a new round's `scores` beat `best` in `measure`, at the sites that both have.

    A pooled score rises when a weak site is away, so other sites must not count. If no site is in
    both rounds, the new round wins unless it has fewer sites.
    """
    later, earlier = scores.get(VALIDATION, {}), best.get(VALIDATION, {})
    shared_sites = [site for site in later if site in earlier]
    if not shared_sites:
        return len(later) >= len(earlier)
    weights = [later[site]["weight"] for site in shared_sites]
    later_mean = fmean([later[site][measure] for site in shared_sites], weights)
    earlier_mean = fmean([earlier[site][measure] for site in shared_sites], weights)
    return later_mean > earlier_mean
