"""When a phase has run enough. It is read from the history, so a resumed run ends alike."""

from dataclasses import dataclass

from fednas.federation.state import SECONDS, State


@dataclass(frozen=True)
class EarlyEnd:
    patience: int | None = None  # scores without a gain
    watched: str = "val_accuracy"
    max_seconds: float | None = None

    def reason(self, state: State, eval_every: int) -> str | None:
        """The key that ends the phase in this state, if one does."""
        history = state.history
        if self.patience:
            # Without a last round's extra score, which a longer run would not have taken.
            rows = history[eval_every - 1 :: eval_every]
            scores = [row[self.watched] for row in rows if self.watched in row]
            if scores and len(scores) - 1 - scores.index(max(scores)) >= self.patience:
                return "patience"
        if self.max_seconds and sum(row.get(SECONDS, 0) for row in history) >= self.max_seconds:
            return "max_seconds"
        return None
