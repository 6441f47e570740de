"""Prints a report's table in the terminal."""

from rich.text import Text

from fednas.console import console
from fednas.report.table_formats import ReportTable, one_line

WIDTH_IN_A_FILE = 1000  # characters, where the output is no terminal


def print_table(table: ReportTable) -> None:
    """Print a table with any title and legend. Columns that do not fit follow in further blocks."""
    if table.title:
        console.print(Text(f"\n{one_line(table.title)}", "bold"))
    for header, *rows in table.text_blocks(
        console.width if console.is_terminal else WIDTH_IN_A_FILE
    ):
        console.print(Text(header.rstrip(), "underline"), *map(str.rstrip, rows), "", sep="\n")
    if table.legend:
        console.print(Text(one_line(table.legend), "dim"), soft_wrap=False)
