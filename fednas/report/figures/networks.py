"""What each budget's network is, and what it scores for its cost."""

from matplotlib import colormaps
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from fednas.report import budgets
from fednas.report.comparison import Comparison
from fednas.report.figures import style
from fednas.report.figures.style import Chart
from fednas.report.trial import Trial

MOST_ROWS = 12


def by_cost(comparison: Comparison) -> Chart | None:
    if not (outcomes := list(budgets.outcomes(comparison))):
        return None
    figure = style.new_figure(style.PAGE, 2.8)
    axes, entries = figure.subplots(), []
    for method in comparison.scored:
        own = [each for each in outcomes if each.method is method]
        drawn = axes.errorbar(
            [each.macs for each in own],
            [100 * each.accuracy for each in own],
            [100 * (each.deviation or 0) for each in own],
            elinewidth=0.6,
            **style.look(comparison.methods.index(method)),
        )
        entries.append((method.label, drawn.lines[0]))
    for most in {each.budget_macs for each in outcomes}:
        axes.axvline(most, color=style.GREY, linewidth=0.6, linestyle=":")
    axes.set(xscale="log", xlabel="Multiply-accumulates an image", ylabel="Test accuracy (%)")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set(major_formatter=EngFormatter(), minor_formatter=NullFormatter())
    axes.grid(axis="y")
    style.add_legend(figure, entries)
    caption = (
        "Accuracy against cost. Each point is the mean of one budget's clients, and dotted lines "
        "are the budgets. Bars are one standard deviation over seeds."
    )
    return Chart("accuracy-by-cost", caption, figure)


def drawing(trial: Trial) -> Chart | None:
    """For any space but DARTS's: a row for each network, and a column for each decision."""
    owners = {"all": trial.results["genotype"]} if trial.results["genotype"] else {}
    clients = trial.results["clients"]
    for places in () if owners else list(budgets.by_budget(trial).values())[::-1][:MOST_ROWS]:
        more = f" and {len(places) - 1:,} more" * (len(places) > 1)
        owners[style.shortened(clients[places[0]]["id"], 18) + more] = clients[places[0]][
            "genotype"
        ]
    networks = {owner: each["choices"] for owner, each in owners.items() if "choices" in each}
    if not networks:
        return None
    decisions = list(dict.fromkeys(name for choices in networks.values() for name in choices))
    figure = style.new_figure(style.PAGE, 0.75 + 0.28 * len(networks))
    axes = figure.subplots()
    for row, choices in enumerate(networks.values()):
        for name, choice in choices.items():
            is_share = not isinstance(choice, str) and 0 <= choice <= 1
            colour = colormaps["Blues"](0.55 * choice) if is_share else "#e6e9ed"
            axes.bar(decisions.index(name), 0.92, 0.96, row - 0.46, color=colour)
            text = style.shortened(choice if isinstance(choice, str) else f"{choice:.3g}", 14)
            axes.text(decisions.index(name), row, text, ha="center", va="center", fontsize=7)
    axes.set_xticks(range(len(decisions)), decisions, rotation=45 * (len(decisions) > 10))
    axes.set_yticks(range(len(networks)), list(networks))
    axes.set(xlim=(-0.5, len(decisions) - 0.5), ylim=(len(networks) - 0.5, -0.5))
    axes.spines[:].set(visible=False)
    axes.tick_params(length=0)
    caption = "Each network's choices. A blank is a decision that does not arise in that network."
    return Chart("networks", caption, figure)
