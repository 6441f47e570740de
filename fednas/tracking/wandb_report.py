"""The comparison as a W&B Report: our tables as text, and live panels of the runs behind them."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

from fednas.errors import FedNASError
from fednas.report.cautions import cautions
from fednas.report.comparison import Comparison
from fednas.report.table_formats import markdown_text, one_line
from fednas.report.tables import summary, tables_of
from fednas.report.trial import Trial
from fednas.tracking import wandb_client
from fednas.tracking.wandb_link import Link
from fednas.tracking.wandb_tracker import TESTED

TITLE_LENGTH = 128  # W&B's limit
MOST_ROWS = 200


def publish(comparisons: Sequence[Comparison], left_out: Sequence[str] = ()) -> str:
    """Save a new report, and give its address."""
    if find_spec("wandb_workspaces") is None:
        raise FedNASError("A W&B Report is an optional install. Run: pip install wandb-workspaces")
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
    # The title becomes part of the address unescaped, so it holds only words.
    datasets = " and ".join(dict.fromkeys(trial.settings["dataset.name"] for trial in trials))
    title = "".join(c if c.isalnum() else " " for c in f"FedNAS comparison on {datasets}")
    blocks = [wr.MarkdownBlock(summary(comparisons).markdown())] if len(comparisons) > 1 else []
    blocks += _notes(wr, left_out)
    report = wr.Report(
        project=project,
        entity=entity or api.default_entity,
        title=title[:TITLE_LENGTH],
        width="fluid",
        blocks=blocks + [block for each in comparisons for block in _blocks(wr, each, project)],
    )
    return report.save().url


def _blocks(wr: Any, comparison: Comparison, project: str) -> Iterator[Any]:
    leading, further = tables_of(comparison)
    yield wr.H1(one_line(comparison.title))
    for table in leading:
        yield wr.H2(one_line(table.title))
        yield wr.MarkdownBlock(table.at_most(MOST_ROWS).markdown())
    yield from _notes(wr, cautions(comparison))
    run_sets = list(_run_sets(wr, comparison, project))
    if run_sets and (panels := list(_panels(wr, comparison))):
        for at, panel in enumerate(panels):
            panel.layout = wr.Layout(x=12 * (at % 2), y=9 * (at // 2), w=12, h=9)
        yield wr.PanelGrid(runsets=run_sets, panels=panels)
    for table in further:
        block = wr.MarkdownBlock(table.at_most(MOST_ROWS).markdown())
        yield wr.H2(one_line(table.title), collapsed_blocks=[block])


def _panels(wr: Any, comparison: Comparison) -> Iterator[Any]:
    """Only those that the runs have something for."""
    from fednas.report.figures import pictures_of  # slow to import

    over_seeds = {"aggregate": True, "groupby_aggfunc": "mean", "groupby_rangefunc": "stddev"}
    for split in ("val", "test") if comparison.has_curves else ():
        score = f"{split}_{comparison.measure}"
        yield wr.LinePlot(title=score, x=f"{TESTED}/round", y=[f"{TESTED}/{score}"], **over_seeds)
    for name in dict.fromkeys(c.name.partition("-row-")[0] for _, c in pictures_of(comparison)):
        yield wr.MediaBrowser(media_keys=[name])


def _notes(wr: Any, lines: Sequence[str]) -> Iterator[Any]:
    if lines:
        yield wr.MarkdownBlock("".join(f"- {markdown_text(line)}\n" for line in lines))


def _run_sets(wr: Any, comparison: Comparison, project: str) -> Iterator[Any]:
    """One for each method that has W&B runs, picked by their ids."""
    for method in comparison.scored:
        if links := _links(method.scored):
            elsewhere = links[0].project != project and links[0].entity
            place = {"entity": links[0].entity, "project": links[0].project} if elsewhere else {}
            ids = f"Metric('ID') in {[link.id for link in links]}"
            yield wr.Runset(name=method.label, filters=ids, **place)


def _links(trials: Sequence[Trial]) -> list[Link]:
    logged = (trial.run for trial in trials if trial.run.config["logger"]["name"] == "wandb")
    return [link for run in logged if (link := Link.read(run.folder))]
