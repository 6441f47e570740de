"""The figure of accuracy against ε, the budget of differential privacy.

A comparison is a group of methods that had the same test images, and each value of ε is a method
of its own there. A nominal ε is one that guarantees nothing, as when the noise came from the seed.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fednas.report import naming
from fednas.report.cell_text import abbreviate
from fednas.report.comparison import Comparison
from fednas.report.figures import style
from fednas.report.figures.style import Chart
from fednas.report.method_runs import MethodRuns

NOISE_SETTINGS = ("privacy.noise", "privacy.epsilon")  # which vary along one curve


class PrivateScore(NamedTuple):
    """A point of a curve. The mean and the deviation are over seeds, in percent."""

    epsilon: float
    mean: float
    deviation: float


def draw_accuracy_by_epsilon(comparison: Comparison) -> Chart | None:
    """Plot test scores against ε, or return None unless some method ran with several values.

    Methods without privacy are horizontal lines.
    """
    private = [method for method in comparison.scored if method.privacy]
    curves = _group_into_curves(private, comparison.score_key)
    if len(curves) == len(private):
        return None
    figure, (axes,) = style.make_panels(style.COLUMN_WIDTH, 2.4)
    for index, (label, points) in enumerate(curves.items()):
        epsilons, means, deviations = zip(*sorted(points), strict=True)
        axes.errorbar(epsilons, means, deviations, label=label, **style.line_style(index))
    has_guarantee = any("epsilon" in method.privacy for method in private)
    style.format_x_axis(axes, "ε" if has_guarantee else "Nominal ε", abbreviate)
    not_private = [method for method in comparison.scored if not method.privacy]
    for index, method in enumerate(not_private, len(curves)):
        dotted = style.line_style(index) | {"marker": "", "linestyle": ":"}
        score = 100 * method.mean(comparison.score_key)
        axes.axhline(score, label=f"{method.label}, no privacy", **dotted)
    axes.set_ylabel(f"{comparison.score_name} (%)")
    style.add_legend(figure)
    caption = f"{comparison.score_name} against the privacy budget ε. A smaller ε is more private."
    return Chart("accuracy-by-epsilon", caption, figure)


def _group_into_curves(
    methods: Sequence[MethodRuns], score_key: str
) -> dict[str, list[PrivateScore]]:
    """Group private methods that differ only in their noise, and return their points by label.

    Args:
        score_key: The key of the test score in results.json.
    """
    names, all_settings = [], []
    for method in methods:
        name = naming.method_name(method.first)
        names.append(name if "epsilon" in method.privacy else f"{name}, nominal ε")
        settings = method.first.method_settings
        all_settings.append({key: settings[key] for key in settings if key not in NOISE_SETTINGS})
    curves: dict[str, list[PrivateScore]] = {}
    for label, method in zip(naming.disambiguate(names, all_settings), methods, strict=True):
        (epsilon,) = method.privacy.values()
        mean, deviation = (100 * (value or 0) for value in method.summarize(score_key).values())
        curves.setdefault(label, []).append(PrivateScore(epsilon, mean, deviation))
    return curves
