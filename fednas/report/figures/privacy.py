"""Accuracy against the privacy budget."""

from fednas.report import naming
from fednas.report.cell_text import count
from fednas.report.comparison import Comparison
from fednas.report.figures import style
from fednas.report.figures.style import Chart


def chart(comparison: Comparison) -> Chart | None:
    private = [method for method in comparison.scored if method.privacy]
    names = [naming.name(m.first) + ", nominal ε" * ("epsilon" not in m.privacy) for m in private]
    budget = "privacy.noise", "privacy.epsilon"
    facts = [{k: v for k, v in m.first.method_settings.items() if k not in budget} for m in private]
    families: dict[str, list[tuple[float, ...]]] = {}
    for label, method in zip(naming.told_apart(names, facts), private, strict=True):
        scores = (100 * (value or 0) for value in method.summary(comparison.score).values())
        families.setdefault(label, []).append((*method.privacy.values(), *scores))
    if len(families) == len(private):
        return None
    figure, (axes,) = style.panels(style.COLUMN, 2.4)
    for row, (label, points) in enumerate(families.items()):
        axes.errorbar(*zip(*sorted(points), strict=True), label=label, **style.look(row))
    style.amounts(axes, "ε" if any("epsilon" in m.privacy for m in private) else "Nominal ε", count)
    for row, method in enumerate((m for m in comparison.scored if not m.privacy), len(families)):
        look = style.look(row) | {"marker": "", "linestyle": ":"}
        axes.axhline(
            100 * method.mean(comparison.score), label=f"{method.label}, no privacy", **look
        )
    axes.set_ylabel(f"{comparison.score_name} (%)")
    style.add_legend(figure)
    return Chart("accuracy-by-epsilon", f"{comparison.score_name} by the privacy budget.", figure)
