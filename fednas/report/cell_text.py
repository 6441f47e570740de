"""Numbers as a table shows them."""

NOTHING = "–"


def percent(mean: float | None, deviation: float | None = None) -> str:
    if mean is None:
        return NOTHING
    return f"{100 * mean:.2f}" + ("" if deviation is None else f" ± {100 * deviation:.2f}")


def points(difference: float) -> str:
    return f"{100 * difference:+.2f}".replace("-", "−")


def count(number: float) -> str:
    number = float(f"{number:.3g}")  # first, so that 999,999 becomes 1 M
    for unit, scale in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("K", 1e3)):
        if number >= scale:
            return f"{number / scale:g} {unit}"
    return f"{number:g}"
