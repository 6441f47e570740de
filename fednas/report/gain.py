"""A site's gain from joining: its test score in the study, minus its score when it works alone.

Both models are tested on the site's own images, and the site stores the paired 95% interval of
their difference. A gain may rest on a single image, so it is never shown without that interval.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fednas.report.cell_text import points

HEADING = "Gain from joining (95% interval)"
BETTER, WORSE = "better", "worse"
UNCLEAR = "no clear difference"
NO_INTERVAL = "cannot tell: no interval"


class Gain(NamedTuple):
    """A difference of two scores and the ends of its interval, all as fractions."""

    value: float
    low: float | None  # None in older runs, and at a site with too few test images
    high: float | None

    @property
    def verdict(self) -> str:
        """Whether the interval shows that joining is better or worse, or shows neither."""
        if self.low is None or self.high is None:
            return NO_INTERVAL
        if self.low > 0:
            return BETTER
        return WORSE if self.high < 0 else UNCLEAR

    @property
    def text(self) -> str:
        """The gain as a table shows it, such as "+9.15 (+3.10 to +14.90)"."""
        if self.low is None or self.high is None:
            return NO_INTERVAL
        text = f"{points(self.value)} ({points(self.low)} to {points(self.high)})"
        return f"{text}, {UNCLEAR}" if self.verdict == UNCLEAR else text


def read_gain(client: Mapping[str, Any], measure: str) -> Gain | None:
    """Read a client's gain from its results, or return None if it lacks either score.

    Args:
        client: The client's entry in results.json.
        measure: "accuracy" or "balanced_accuracy".
    """
    joined, alone = client.get(f"test_{measure}"), client.get(f"alone_test_{measure}")
    if joined is None or alone is None:
        return None
    low, high = client.get(f"gain_{measure}_low"), client.get(f"gain_{measure}_high")
    return Gain(joined - alone, low, high)


def count_verdicts(gains: Sequence[Gain]) -> str | None:
    """Say on how many seeds joining was clearly better or worse, given one gain for each seed.

    Seeds split the same images anew, so their intervals cannot be pooled into a narrower one.

    Returns:
        Such as "better on 2 of 3", or None unless at least two gains have an interval.
    """
    verdicts = [gain.verdict for gain in gains if gain.verdict != NO_INTERVAL]
    if len(verdicts) < 2:
        return None
    counts = [f"{kind} on {verdicts.count(kind)}" for kind in (BETTER, WORSE) if kind in verdicts]
    return f"{', '.join(counts) or 'none'} of {len(verdicts)}"


def explain(noun: str) -> str:
    """Write the legend of the columns for the gain. `noun` is "site" or "client"."""
    return (
        f"Alone is the score of a model made the same way from only that {noun}'s images. "
        "The gain is the difference, in percentage points."
    )
