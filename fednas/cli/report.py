"""`fednas report DIR…`: compare stored runs."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from fednas.console import console
from fednas.errors import FedNASError
from fednas.report import PAGE, write_report
from fednas.report.cautions import cautions
from fednas.report.comparison import Comparison, compare
from fednas.report.discovery import Found, find_runs
from fednas.report.table_formats import Table, one_line
from fednas.report.tables import summary, tables_of
from fednas.tracking import wandb_client, wandb_report
from fednas.tracking.wandb_tracker import only_a_warning

DEFAULT_OUT = Path("report")  # for several folders
WIDTH_IN_A_FILE, MOST_ROWS = 1000, 40

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="fednas report", description="Compare runs: tables, figures and report.html."
    )
    parser.add_argument(
        "folders", nargs="+", type=_path, metavar="DIR", help="a run's folder, or one above it"
    )
    parser.add_argument(
        "--out", type=_path, help=f"where to write (default: DIR, or ./{DEFAULT_OUT} for several)"
    )
    parser.add_argument("--wandb", action="store_true", help="also publish a W&B Report")
    parser.add_argument(
        "--against", metavar="ROW", help="the row to compare with: its number, or its label's start"
    )
    for flag, meaning in (
        ("--tune", "let validation choose this key too, within a row"),
        ("--apart", "give each value of this key a row, where validation would choose one"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar="KEY", help=meaning)
    given = parser.parse_intermixed_args(arguments)
    found = _found(given.folders)
    if not found.runs:
        raise FedNASError(
            f"No run has ended in {', '.join(map(str, given.folders))}. "
            "Give the out= folder of a run or a sweep."
        )
    out = given.out or (given.folders[0] if len(given.folders) == 1 else DEFAULT_OUT)
    comparisons = compare(found.runs, given.against, given.tune, given.apart)
    _report(comparisons, found, out)
    if given.wandb:
        _publish(comparisons, found)
    return 0


def after_sweep(folder: Path, publish: bool) -> None:
    """Print and write the sweep's report, and publish it too if the user is logged in to W&B."""
    found = _found([folder])
    if not found.runs:
        log.warning("No run has ended in %s, so there is no report.", folder)
        return
    comparisons = compare(found.runs)
    _report(comparisons, found, folder)
    if publish and all(wandb_client.may_upload(run.config) for run in found.runs):
        with only_a_warning("The W&B Report is not published"):
            if wandb_client.logged_in():
                _publish(comparisons, found)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _found(folders: Sequence[Path]) -> Found:
    found = find_runs(folders)
    for sentence in found.left_out:
        log.warning("%s", one_line(sentence))
    return found


def _report(comparisons: Sequence[Comparison], found: Found, out: Path) -> None:
    for comparison in comparisons:
        console.print(Text(f"\n{one_line(comparison.title)}", "bold"))
        for table in tables_of(comparison)[0]:
            _print(table.at_most(MOST_ROWS))
        for caution in cautions(comparison):
            console.print(Text.assemble(("Warning: ", "yellow"), one_line(caution)))
    if len(comparisons) > 1:
        _print(summary(comparisons))
    write_report(comparisons, out, found.left_out)
    console.print(f"\nReport: {out / PAGE}")


def _publish(comparisons: Sequence[Comparison], found: Found) -> None:
    console.print(f"W&B Report: {wandb_report.publish(comparisons, found.left_out)}")


def _print(table: Table) -> None:
    console.print(Text(f"\n{one_line(table.title)}", "bold"))
    for header, *rows in table.blocks(console.width if console.is_terminal else WIDTH_IN_A_FILE):
        console.print(Text(header, "underline"), *rows, "", sep="\n")
    console.print(Text(one_line(table.legend), "dim"), soft_wrap=False)
