"""Publishes a report on Weights & Biases (W&B): its tables as text, and live panels of its runs.

A comparison is a group of methods that had the same test images, and a trial is one stored run. A
link names the W&B run that logged a trial. Throughout, `reports` is the optional module
`wandb_workspaces.reports.v2`, whose blocks make up a W&B Report.
"""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

from fednas.errors import FedNASError
from fednas.report.cautions import cautions
from fednas.report.comparison import Comparison
from fednas.report.table_formats import markdown_text, one_line
from fednas.report.tables import summary_table, tables_of
from fednas.report.trial import Trial
from fednas.tracking import wandb_client
from fednas.tracking.wandb_link import WandbLink
from fednas.tracking.wandb_tracker import TESTED

MAX_TITLE_LENGTH = 128  # W&B's limit
MAX_ROWS = 200  # of a table


def publish(comparisons: Sequence[Comparison], left_out: Sequence[str] = ()) -> str:
    """Save a new W&B Report and return its URL, or raise FedNASError with what the user can do.

    Args:
        comparisons: Each becomes a section of the report.
        left_out: A sentence for each run that has no result.
    """
    if find_spec("wandb_workspaces") is None:
        raise FedNASError("A W&B Report is an optional install. Run: pip install wandb-workspaces")
    try:
        if wandb_client.logged_in():
            return _save_report(comparisons, left_out)
    except Exception as error:
        raise FedNASError(
            f"W&B did not take the report: {error}. Check the connection and `wandb login "
            "--verify`, then run `fednas report DIR --wandb`."
        ) from error
    raise FedNASError("A W&B Report needs a login. Run `wandb login`, and leave WANDB_MODE unset.")


def _save_report(comparisons: Sequence[Comparison], left_out: Sequence[str]) -> str:
    """Build the report, save it in the project of its first logged run, and return its URL.

    Args:
        left_out: A sentence for each run that has no result.
    """
    import wandb_workspaces.reports.v2 as reports

    trials = [trial for comparison in comparisons for trial in comparison.trials]
    if links := _read_links(trials):
        project, entity = links[0].project, links[0].entity
    else:
        logger_config = trials[0].run.config["logger"]
        project, entity = wandb_client.choose_project(logger_config), logger_config.get("entity")
    api = wandb_client.import_wandb().Api()
    entity = entity or api.settings["entity"] or api.default_entity

    blocks: list[Any] = []
    if len(comparisons) > 1:
        blocks.append(reports.MarkdownBlock(summary_table(comparisons).markdown()))
    blocks += _bullet_list(reports, left_out)
    for comparison in comparisons:
        blocks += _section_blocks(reports, comparison, project)
    report = reports.Report(
        project=project, entity=entity, title=_title(trials), width="fluid", blocks=blocks
    )
    return report.save().url


def _title(trials: Sequence[Trial]) -> str:
    """Title the report after its datasets, in plain words, since W&B puts it in a URL unescaped."""
    datasets = " and ".join(dict.fromkeys(trial.settings["dataset.name"] for trial in trials))
    title = f"FedNAS comparison on {datasets}"[:MAX_TITLE_LENGTH]
    return "".join(character if character.isalnum() else " " for character in title)


def _section_blocks(reports: Any, comparison: Comparison, project: str) -> Iterator[Any]:
    """Yield a comparison's blocks: main tables, warnings, live panels, and folded details.

    Args:
        project: The W&B project that the report is saved in.
    """
    main_tables, detail_tables = tables_of(comparison)
    yield reports.H1(one_line(comparison.title))
    for table in main_tables:
        yield reports.H2(one_line(table.title))
        yield reports.MarkdownBlock(table.first_rows(MAX_ROWS).markdown())
    yield from _bullet_list(reports, cautions(comparison))
    run_sets = list(_run_sets(reports, comparison, project))
    panels = list(_panels(reports, comparison)) if run_sets else []
    if panels:
        for index, panel in enumerate(panels):  # two side by side
            panel.layout = reports.Layout(x=12 * (index % 2), y=9 * (index // 2), w=12, h=9)
        yield reports.PanelGrid(runsets=run_sets, panels=panels)
    for table in detail_tables:
        block = reports.MarkdownBlock(table.first_rows(MAX_ROWS).markdown())
        yield reports.H2(one_line(table.title), collapsed_blocks=[block])


def _panels(reports: Any, comparison: Comparison) -> Iterator[Any]:
    """Yield a panel for each learning curve and each kind of figure that the runs have logged."""
    from fednas.report.figures import single_run_charts  # slow to import

    if comparison.has_curves:
        for split in ("val", "test"):
            score_key = f"{split}_{comparison.measure}"
            yield reports.LinePlot(
                title=score_key,
                x=f"{TESTED}/round",
                y=[f"{TESTED}/{score_key}"],
                aggregate=True,  # over a method's seeds
                groupby_aggfunc="mean",
                groupby_rangefunc="stddev",
            )
    names = (chart.name.partition("-row-")[0] for _, chart in single_run_charts(comparison))
    for name in dict.fromkeys(names):
        yield reports.MediaBrowser(media_keys=[name])


def _bullet_list(reports: Any, sentences: Sequence[str]) -> Iterator[Any]:
    """Yield one block that lists the sentences, or no block if there are none."""
    if sentences:
        yield reports.MarkdownBlock("".join(f"- {markdown_text(text)}\n" for text in sentences))


def _run_sets(reports: Any, comparison: Comparison, project: str) -> Iterator[Any]:
    """Yield a set of W&B runs for each method that logged any, picked by their ids.

    Args:
        project: The report's own project. A set whose runs lie elsewhere names theirs.
    """
    for method in comparison.scored:
        links = _read_links(method.scored)
        if not links:
            continue
        location = {}
        if links[0].project != project and links[0].entity:
            location = {"entity": links[0].entity, "project": links[0].project}
        id_filter = f"Metric('ID') in {[link.id for link in links]}"
        yield reports.Runset(name=method.label, filters=id_filter, **location)


def _read_links(trials: Sequence[Trial]) -> list[WandbLink]:
    """Read the link to its W&B run from each trial that has one."""
    logged = [trial.run for trial in trials if trial.run.config["logger"]["name"] == "wandb"]
    links = [WandbLink.read(run.folder) for run in logged]
    return [link for link in links if link is not None]
