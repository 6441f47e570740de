"""`fednas report DIR…` compares stored runs: it prints their main tables, and writes a report.

A comparison is a group of methods that were scored on the same test images.
"""

import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from fednas.cli.table_output import print_table
from fednas.console import console
from fednas.errors import FedNASError
from fednas.report import write_report
from fednas.report.cautions import cautions
from fednas.report.comparison import Comparison, compare
from fednas.report.discovery import FoundRuns, find_runs
from fednas.report.table_formats import one_line
from fednas.report.tables import summary_table, tables_of
from fednas.store.report_files import PAGE
from fednas.tracking import wandb_client, wandb_report
from fednas.tracking.wandb_tracker import warn_on_error

DEFAULT_OUT = Path("report")  # for a report on several folders
MAX_PRINTED_ROWS = 40

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> int:
    """Run `fednas report` with the command line's remaining arguments, and return the exit code."""
    options = _parse(arguments)
    found_runs = _find_runs_and_warn(options.folders)
    if not found_runs.runs:
        raise FedNASError(
            f"No run has ended in {', '.join(map(str, options.folders))}. "
            "Give the out= folder of a run or a sweep."
        )
    default_out = options.folders[0] if len(options.folders) == 1 else DEFAULT_OUT
    comparisons = compare(found_runs.runs, options.against, options.tune, options.apart)
    _print_and_write(comparisons, found_runs.left_out, options.out or default_out)
    if options.wandb:
        _publish(comparisons, found_runs.left_out)
    return 0


def _parse(arguments: Sequence[str]) -> Namespace:
    """Parse the command's arguments."""
    parser = ArgumentParser(
        "fednas report", description="Compare runs: tables, figures and report.html."
    )
    parser.add_argument(
        "folders", nargs="+", type=_user_path, metavar="DIR", help="a run's folder, or one above it"
    )
    parser.add_argument(
        "--out",
        type=_user_path,
        help=f"where to write (default: DIR, or ./{DEFAULT_OUT} for several)",
    )
    parser.add_argument("--wandb", action="store_true", help="also publish a W&B Report")
    parser.add_argument(
        "--against", metavar="ROW", help="the row to compare with: its number, or its label's start"
    )
    for flag, meaning in (
        ("--tune", "merge rows that differ in this setting, and keep the best on validation"),
        ("--apart", "give each value of this hyperparameter a row, and not only the best"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar="KEY", help=meaning)
    return parser.parse_intermixed_args(arguments)


def after_sweep(folder: Path, publish: bool) -> None:
    """Print and write the report on a sweep's runs.

    Args:
        folder: The sweep's folder, which holds its runs and gets the report.
        publish: Whether to send the report to W&B too. It is sent only if the user is logged in
            and all the runs may go online.
    """
    found_runs = _find_runs_and_warn([folder])
    if not found_runs.runs:
        log.warning("No run has ended in %s, so there is no report.", folder)
        return
    comparisons = compare(found_runs.runs)
    _print_and_write(comparisons, found_runs.left_out, folder)
    if publish and all(wandb_client.may_upload(run.config) for run in found_runs.runs):
        with warn_on_error("The W&B Report is not published"):
            if wandb_client.logged_in():
                _publish(comparisons, found_runs.left_out)


def _user_path(text: str) -> Path:
    """Turn an argument into a path, with ~ expanded."""
    return Path(text).expanduser()


def _find_runs_and_warn(folders: Sequence[Path]) -> FoundRuns:
    """Find the runs in and below the folders, and warn of each that is unfinished or damaged."""
    found_runs = find_runs(folders)
    for sentence in found_runs.left_out:
        log.warning("%s", one_line(sentence))
    return found_runs


def _print_and_write(comparisons: Sequence[Comparison], left_out: Sequence[str], out: Path) -> None:
    """Print each comparison's main tables and warnings, and write the whole report into `out`.

    Args:
        left_out: A sentence for each run that has no result.
    """
    for comparison in comparisons:
        console.print(Text(f"\n{one_line(comparison.title)}", "bold"))
        main_tables, _ = tables_of(comparison)
        for table in main_tables:
            print_table(table.first_rows(MAX_PRINTED_ROWS))
        for caution in cautions(comparison):
            console.print(Text.assemble(("Warning: ", "yellow"), one_line(caution)))
    if len(comparisons) > 1:
        print_table(summary_table(comparisons))
    write_report(comparisons, out, left_out)
    console.print(f"\nReport: {out / PAGE}")


def _publish(comparisons: Sequence[Comparison], left_out: Sequence[str]) -> None:
    """Publish a W&B Report, with the sentences on runs `left_out`, and print its address."""
    console.print(f"W&B Report: {wandb_report.publish(comparisons, left_out)}")
