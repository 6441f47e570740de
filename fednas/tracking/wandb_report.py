"""The comparison as a W&B Report: our tables as text, and live panels of the runs behind them."""

from collections.abc import Iterator, Sequence
from typing import Any

from fednas.errors import FedNASError
from fednas.report import costs, sites
from fednas.report.cautions import cautions
from fednas.report.comparison import Comparison
from fednas.report.table_formats import markdown_text, one_line
from fednas.report.tables import leading_tables
from fednas.report.trial import Trial
from fednas.tracking import wandb_client
from fednas.tracking.wandb_link import Link
from fednas.tracking.wandb_tracker import PICTURES, SPENT, TESTED

TITLE_LENGTH = 128  # W&B's limit
MOST_ROWS = 200


def publish(comparisons: Sequence[Comparison], left_out: Sequence[str] = ()) -> str:
    """Save a new report, and give its address."""
    try:
        if wandb_client.logged_in():
            return _save(comparisons, left_out)
    except Exception as error:
        raise FedNASError(
            f"W&B did not take the report: {error}. Check the connection and `wandb login "
            "--verify`, then run `fednas report DIR --wandb`."
        ) from error
    raise FedNASError("A W&B Report needs a login. Run `wandb login`, and leave WANDB_MODE unset.")


def _save(comparisons: Sequence[Comparison], left_out: Sequence[str]) -> str:
    import wandb_workspaces.reports.v2 as wr

    trials = [trial for comparison in comparisons for trial in comparison.trials]
    logger = trials[0].run.config["logger"]
    home = next(iter(_links(trials)), None)
    project = home.project if home else wandb_client.chosen_project(logger)
    api = wandb_client.client().Api()
    entity = (home.entity if home else logger.get("entity")) or api.settings["entity"]
    blocks = [block for each in comparisons for block in _blocks(wr, each, project)]
    report = wr.Report(
        project=project,
        entity=entity or api.default_entity,
        title=_title(comparisons),
        description=f"{len(trials)} runs, compared by FedNAS.",
        width="fluid",
        blocks=[*_notes(wr, left_out), *blocks],
    )
    return report.save().url


def _title(comparisons: Sequence[Comparison]) -> str:
    """It becomes part of the address unescaped, so it holds only words."""
    datasets = dict.fromkeys(each.first.settings["dataset.name"] for each in comparisons)
    title = f"FedNAS comparison on {' and '.join(datasets)}"
    return "".join(each if each.isalnum() else " " for each in title)[:TITLE_LENGTH]


def _blocks(wr: Any, comparison: Comparison, project: str) -> Iterator[Any]:
    for at, table in enumerate(leading_tables(comparison)):
        yield (wr.H2 if at else wr.H1)(one_line(table.title))
        yield wr.MarkdownBlock(table.markdown())
    yield from _notes(wr, cautions(comparison))
    methods = comparison.methods
    if chosen := _run_sets(wr, {each.label: each.scored for each in methods}, project):
        yield wr.H2("At the chosen settings")
        over_seeds = {"aggregate": True, "groupby_aggfunc": "mean", "groupby_rangefunc": "stddev"}
        curves = [
            wr.LinePlot(title=title, x=f"{TESTED}/round", y=[f"{TESTED}/{score}"], **over_seeds)
            for title, score in (("Validation", "val_accuracy"), ("Test", "test_accuracy"))
        ]
        curves += [
            wr.LinePlot(
                title=f"Test, by {cost.name}", x=f"{SPENT}/{cost.key}", y=[f"{SPENT}/test_accuracy"]
            )
            for cost in costs.COSTS
        ]
        pictures = [wr.MediaBrowser(media_keys=[key]) for key in PICTURES]
        yield wr.PanelGrid(runsets=chosen, panels=_two_a_row(wr, [*curves, *pictures]))
    swept = dict.fromkeys(key for method in methods for key, *_ in method.sweeps())
    if swept and (every := _run_sets(wr, {each.label: each.trials for each in methods}, project)):
        yield wr.H2("By tuned setting")
        score = wr.SummaryMetric(comparison.first.criterion)
        plots = [wr.ScatterPlot(x=wr.Config(key), y=score, log_x=True) for key in swept]
        yield wr.PanelGrid(runsets=every, panels=_two_a_row(wr, plots))
    for table in sites.tables(comparison):
        block = wr.MarkdownBlock(table.at_most(MOST_ROWS).markdown())
        yield wr.H2(one_line(table.title), collapsed_blocks=[block])


def _notes(wr: Any, lines: Sequence[str]) -> Iterator[Any]:
    if lines:
        yield wr.MarkdownBlock("".join(f"- {markdown_text(line)}\n" for line in lines))


def _run_sets(wr: Any, trials: dict[str, list[Trial]], project: str) -> list[Any]:
    """One for each method that has W&B runs, picked by their ids."""
    run_sets = []
    for label, its in trials.items():
        if links := _links(its):
            elsewhere = links[0].project != project and links[0].entity
            place = {"entity": links[0].entity, "project": links[0].project} if elsewhere else {}
            ids = f"Metric('ID') in {[link.id for link in links]}"
            run_sets.append(wr.Runset(name=label, filters=ids, **place))
    return run_sets


def _links(trials: Sequence[Trial]) -> list[Link]:
    logged = (trial.run for trial in trials if trial.run.config["logger"]["name"] == "wandb")
    return [link for run in logged if (link := Link.read(run.folder))]


def _two_a_row(wr: Any, panels: list[Any]) -> list[Any]:
    for at, panel in enumerate(panels):
        panel.layout = wr.Layout(x=12 * (at % 2), y=9 * (at // 2), w=12, h=9)
    return panels
